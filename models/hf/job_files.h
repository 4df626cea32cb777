// What a job changes in the files that are exported with its weights.

#ifndef ZEROD_MODELS_HF_JOB_FILES_H_
#define ZEROD_MODELS_HF_JOB_FILES_H_

#include <map>
#include <string>

#include "core/job_spec.h"

namespace zerod {

// A model's `files`, with the job's own chat template, if any, replacing all of the model's, and
// with the tokens that end its answers among those at which generation stops.
std::map<std::string, std::string> WithJobsChatSettings(std::map<std::string, std::string> files,
                                                        const BuiltInSpec& job);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_JOB_FILES_H_
