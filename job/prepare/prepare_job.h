// From the flags of `zerod train` to a job with every choice made. Cheap checks come first.

#ifndef ZEROD_JOB_PREPARE_PREPARE_JOB_H_
#define ZEROD_JOB_PREPARE_PREPARE_JOB_H_

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "job/plan/resolve_config.h"
#include "job/prepare/observer.h"
#include "job/prepare/resolve_job.h"
#include "job/prepare/train_options.h"

namespace zerod {

// The text of the file that --config names.
absl::StatusOr<std::string> ReadConfig(const std::string& path);

// Whose fault an error of a preparation is. Only InvalidArgument means that the input was wrong.
absl::Status BlameInput(const absl::Status& status);

// Checks all that needs no model, and writes nothing.
absl::StatusOr<ConfigRequest> CheckOptions(const TrainOptions& options);

// Finds or downloads the model, writes the data's rows to `new_tokens`, and resolves the config.
// The job reads them at `tokens`, where an earlier job's may lie, to be reused if nothing changed.
// `request` is what CheckOptions() returned. The job keeps the threads of an `earlier` one, and its
// batch's shape if only the number of workers would change it. It must fit in memory on any number
// of workers down to `least_workers`, if that is given.
absl::StatusOr<PreparedJob> PrepareJob(const TrainOptions& options, ConfigRequest request,
                                       const std::optional<JobSpec>& earlier,
                                       const std::filesystem::path& new_tokens,
                                       const std::filesystem::path& tokens, Observer& observer,
                                       std::optional<int> least_workers = {});

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_PREPARE_JOB_H_
