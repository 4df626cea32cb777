// What a job needs of its `--out`, checked before the first step instead of after the last.

#ifndef ZEROD_JOB_PREPARE_OUT_NEEDS_H_
#define ZEROD_JOB_PREPARE_OUT_NEEDS_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "core/job_spec.h"
#include "job/plan/resolve_config.h"
#include "job/prepare/out_folder.h"
#include "models/spec/model_spec.h"

namespace zerod {

// Does in `dir` what a save and an export do, and leaves nothing. An error says what failed.
absl::Status RehearseSave(const std::filesystem::path& dir);

// Refuses a job whose disk offload or result would not fit, and warns of checkpoints that would
// not.
absl::Status CheckFreeSpace(const OutFolder& out, const JobSpec& job, const ConfigRequest& request,
                            const TrainConfig& config, std::vector<std::string>& warnings);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_OUT_NEEDS_H_
