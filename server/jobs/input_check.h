// Checks of what callers send. Each error is InvalidArgument, and names the field.

#ifndef ZEROD_SERVER_JOBS_INPUT_CHECK_H_
#define ZEROD_SERVER_JOBS_INPUT_CHECK_H_

#include <string_view>

#include "absl/status/status.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

// Short UTF-8 with no control character, so it is safe in a log and on a terminal. May be empty.
absl::Status CheckName(std::string_view field, std::string_view name);
absl::Status CheckAbsolutePath(std::string_view field, std::string_view path);
// A path that a caller may read in a job's out_dir.
absl::Status CheckResultPath(std::string_view path);
absl::Status CheckWorkerCounts(int min_workers, int max_workers);
// Unless the job's preparation found that it would not fit in memory on each number of workers that
// `status` allows.
absl::Status CheckFit(const v1::JobSpec& spec, const v1::JobStatus& status);

absl::Status CheckRequest(const v1::JobRequest& request);
// All but what the config says.
absl::Status CheckSpec(const v1::JobSpec& spec, const v1::Checkpoints& checkpoints);
absl::Status CheckWorker(const v1::WorkerId& id, const v1::WorkerInfo& info);

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_INPUT_CHECK_H_
