#ifndef ZEROD_CLIENT_COMMANDS_PLAN_H_
#define ZEROD_CLIENT_COMMANDS_PLAN_H_

#include "client/commands/commands.h"

namespace zerod {

// `zerod plan`: what `train` would do with the same flags, and whether it fits.
void AddPlanCommand(Commands& commands);

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_PLAN_H_
