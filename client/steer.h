#ifndef ZEROD_CLIENT_STEER_H_
#define ZEROD_CLIENT_STEER_H_

#include "client/commands.h"

namespace zerod {

// The commands that act on a running coordinator.
void AddSteeringCommands(Commands& commands);

}  // namespace zerod

#endif  // ZEROD_CLIENT_STEER_H_
