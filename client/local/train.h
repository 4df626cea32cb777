// `zerod train`, from its parsed flags to its exit status.

#ifndef ZEROD_CLIENT_LOCAL_TRAIN_H_
#define ZEROD_CLIENT_LOCAL_TRAIN_H_

#include "client/commands/commands.h"
#include "host/stop_signals.h"
#include "job/prepare/train_options.h"

namespace zerod {

// `zerod train`: prepares the job, runs it on a coordinator and workers of its own, and returns the
// exit status. After a signal to stop it cleans up, and then ends the process by that signal.
int Train(const TrainOptions& options, StopSignals& signals);

}  // namespace zerod

#endif  // ZEROD_CLIENT_LOCAL_TRAIN_H_
