// The job of a Python script, for `zerod run` and `zerod submit SCRIPT`.

#ifndef ZEROD_JOB_PREPARE_SCRIPT_JOB_H_
#define ZEROD_JOB_PREPARE_SCRIPT_JOB_H_

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "job/prepare/observer.h"
#include "job/prepare/out_folder.h"
#include "job/prepare/resolve_job.h"
#include "job/prepare/train_options.h"

namespace zerod {

absl::Status CheckScriptExists(const ScriptSpec& script);

// Readies `out`, whose metrics stay until the script has said at which step it begins. Of
// `options`, only those on the workers count.
absl::StatusOr<PreparedJob> BeginScriptJob(const ScriptSpec& script, const TrainOptions& options,
                                           OutFolder& out, Observer& observer);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_SCRIPT_JOB_H_
