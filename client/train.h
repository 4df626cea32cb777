#ifndef ZEROD_CLIENT_TRAIN_H_
#define ZEROD_CLIENT_TRAIN_H_

#include "worker/prepare/train_options.h"
#include "worker/agent/stop_signals.h"

namespace zerod {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitBadInput = 2;

// `zerod train`: prepares the job, runs it on a coordinator and workers of its own, and returns the
// exit status. After Ctrl-C or SIGTERM it cleans up, and then ends the process by that signal.
int Train(const TrainOptions& options, StopSignals& signals);

}  // namespace zerod

#endif  // ZEROD_CLIENT_TRAIN_H_
