// From the flags of `zerod train` to a job with every choice made. Cheap checks come first.

#ifndef ZEROD_JOB_PREPARE_PREPARE_JOB_H_
#define ZEROD_JOB_PREPARE_PREPARE_JOB_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "job/plan/resolve_config.h"
#include "job/prepare/observer.h"
#include "job/prepare/out_folder.h"
#include "job/prepare/resolve_job.h"
#include "job/prepare/train_options.h"

namespace zerod {

// The text of the small file that `flag` names, which should be `kind`.
absl::StatusOr<std::string> ReadSettings(std::string_view flag, const std::string& path,
                                         std::string_view kind);
// The text of the file that --config names, or its value if that is a JSON object.
absl::StatusOr<std::string> ReadConfig(const std::string& path);

// Whose fault an error of a preparation is. Only InvalidArgument means that the input was wrong.
absl::Status BlameInput(const absl::Status& status);

// Checks all that needs no model, and writes nothing.
absl::StatusOr<ConfigRequest> CheckOptions(const TrainOptions& options);

// Finds or downloads the model, resolves the config, and leaves the model's small files and the
// data's rows ready for `out` to begin with. `request` is what CheckOptions() returned. The job
// keeps the threads and the hub commit of an `earlier` one, and its batch's shape if only the
// number of workers would change it. It must fit in memory on any number of workers down to
// `least_workers`, if that is given.
absl::StatusOr<PreparedJob> PrepareJob(const TrainOptions& options, ConfigRequest request,
                                       const std::optional<JobSpec>& earlier, const OutFolder& out,
                                       Observer& observer, std::optional<int> least_workers = {});

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_PREPARE_JOB_H_
