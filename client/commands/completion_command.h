#ifndef ZEROD_CLIENT_COMMANDS_COMPLETION_COMMAND_H_
#define ZEROD_CLIENT_COMMANDS_COMPLETION_COMMAND_H_

#include "client/commands/commands.h"

namespace zerod {

// `root` has the commands. A prefix command among them is another program, with AddProgramFlags().
void AddCompletionCommand(Commands& commands, const CLI::App& root);

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_COMPLETION_COMMAND_H_
