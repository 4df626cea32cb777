// How one job differs from another that it would continue.

#ifndef ZEROD_JOB_PREPARE_JOB_DIFFERENCES_H_
#define ZEROD_JOB_PREPARE_JOB_DIFFERENCES_H_

#include <string>
#include <vector>

#include "core/job_spec.h"

namespace zerod {

// A phrase for each way in which `now` trains something else than `before`. Its length, where its
// files lie, and how the work is spread over processes and memory are not among them.
std::vector<std::string> JobDifferences(const JobSpec& before, const JobSpec& now);

// The same, for two resolved configs.
std::vector<std::string> ConfigDifferences(const std::string& before, const std::string& now);

// Whether they have the same config.json and weights, wherever those lie.
bool HaveSameModel(const JobSpec& a, const JobSpec& b);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_JOB_DIFFERENCES_H_
