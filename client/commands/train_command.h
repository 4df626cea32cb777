#ifndef ZEROD_CLIENT_COMMANDS_TRAIN_COMMAND_H_
#define ZEROD_CLIENT_COMMANDS_TRAIN_COMMAND_H_

#include "client/commands/commands.h"

namespace zerod {

// `zerod train`: the flags of a job, and those of the processes that run it.
void AddTrainCommand(Commands& commands);

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_TRAIN_COMMAND_H_
