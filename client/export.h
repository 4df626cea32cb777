#ifndef ZEROD_CLIENT_EXPORT_H_
#define ZEROD_CLIENT_EXPORT_H_

#include "worker/agent/stop_signals.h"
#include "worker/models/folder/export_checkpoint.h"

namespace zerod {

// `zerod export`: returns the exit status. After Ctrl-C or SIGTERM it removes what it has written,
// and then ends the process by that signal.
int Export(ExportOptions options, StopSignals& signals);

}  // namespace zerod

#endif  // ZEROD_CLIENT_EXPORT_H_
