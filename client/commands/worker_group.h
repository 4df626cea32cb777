// `zerod worker` on a machine with several devices.

#ifndef ZEROD_CLIENT_COMMANDS_WORKER_GROUP_H_
#define ZEROD_CLIENT_COMMANDS_WORKER_GROUP_H_

#include <string>
#include <vector>

#include "host/stop_signals.h"

namespace zerod {

// Runs a zerod-worker for each of `devices`, with the rest of `words` as its flags, until all have
// left, and returns the exit status. It passes signals on, and replaces a worker that crashes.
int RunWorkerGroup(std::vector<std::string> words, const std::vector<std::string>& devices,
                   StopSignals& signals);

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_WORKER_GROUP_H_
