// `zerod run`, once its flags are read.

#ifndef ZEROD_CLIENT_LOCAL_RUN_SCRIPT_H_
#define ZEROD_CLIENT_LOCAL_RUN_SCRIPT_H_

#include "absl/status/status.h"
#include "client/terminal/console.h"
#include "core/job_spec.h"
#include "host/stop_signals.h"
#include "job/prepare/train_options.h"

namespace zerod {

// Runs the script on a local cluster, with this process's standard output and error. Whatever the
// script does wrong is Aborted, and not InvalidArgument.
absl::Status RunScript(const ScriptSpec& script, TrainOptions options, StopSignals& signals,
                       Console& console);

}  // namespace zerod

#endif  // ZEROD_CLIENT_LOCAL_RUN_SCRIPT_H_
