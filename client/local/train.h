// `zerod train`, from its parsed flags to its exit status.

#ifndef ZEROD_CLIENT_LOCAL_TRAIN_H_
#define ZEROD_CLIENT_LOCAL_TRAIN_H_

#include "absl/status/status.h"
#include "client/commands/commands.h"
#include "client/terminal/console.h"
#include "host/stop_signals.h"
#include "job/prepare/train_options.h"

namespace zerod {

// `zerod train`: prepares the job, runs it on a coordinator and workers of its own, and returns the
// exit status. After a signal to stop it cleans up, and then ends the process by that signal.
int Train(const TrainOptions& options, StopSignals& signals);

struct EvalOptions {
  TrainOptions job;
  bool json = false;
};
// Likewise `zerod eval`: a job of no steps, in a temporary folder.
int Evaluate(const EvalOptions& options, StopSignals& signals);

// That ending, for a command whose processes are gone.
int ExitAfterLocalJob(const absl::Status& status, StopSignals& signals, Console& console);

}  // namespace zerod

#endif  // ZEROD_CLIENT_LOCAL_TRAIN_H_
