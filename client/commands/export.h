#ifndef ZEROD_CLIENT_COMMANDS_EXPORT_H_
#define ZEROD_CLIENT_COMMANDS_EXPORT_H_

#include "client/commands/commands.h"

namespace zerod {

// `zerod export`. After Ctrl-C or SIGTERM it removes what it has written, and then ends the process
// by that signal.
void AddExportCommand(Commands& commands);

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_EXPORT_H_
