// The preparation of a job whose model and data a rank program has registered (zerod/program.h).

#ifndef ZEROD_JOB_PREPARE_REGISTERED_JOB_H_
#define ZEROD_JOB_PREPARE_REGISTERED_JOB_H_

#include <optional>

#include "absl/status/statusor.h"
#include "job/prepare/resolve_job.h"

namespace zerod {

// Sets `options.registered` if --model names a model of the rank program, which this runs to ask.
// A name needs no kRegisteredPrefix unless a folder has it too. NotFound if the program lacks one.
absl::Status FindRegistered(TrainOptions& options);

// The rest of PrepareJob(), for those options.
absl::StatusOr<PreparedJob> PrepareRegisteredJob(const TrainOptions& options, ConfigRequest request,
                                                 const std::optional<JobSpec>& earlier);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_REGISTERED_JOB_H_
