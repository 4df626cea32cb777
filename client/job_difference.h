#ifndef ZEROD_CLIENT_JOB_DIFFERENCE_H_
#define ZEROD_CLIENT_JOB_DIFFERENCE_H_

#include <string>
#include <vector>

#include "zerod/v1/control.pb.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

// A phrase for each way in which `now` is another job than `before`. Where its files lie, and on
// how many workers and threads it runs, are not among them.
std::vector<std::string> JobDifferences(const v1::Job& before, const v1::SubmitJobRequest& now);

}  // namespace zerod

#endif  // ZEROD_CLIENT_JOB_DIFFERENCE_H_
