// The commands that set up, run and use a cluster, by the file that has them. See docs/cli.md.

#ifndef ZEROD_CLIENT_COMMANDS_CLUSTER_COMMANDS_H_
#define ZEROD_CLIENT_COMMANDS_CLUSTER_COMMANDS_H_

#include "client/commands/commands.h"

namespace zerod {

void AddCredentialsCommand(Commands& commands);
void AddDaemonCommands(Commands& commands);  // serve, worker
void AddSelftestCommand(Commands& commands);
void AddSubmitCommand(Commands& commands);
void AddReportCommands(Commands& commands);    // jobs, workers, status
void AddWatchCommands(Commands& commands);     // watch, wait, logs
void AddSteeringCommands(Commands& commands);  // pause, resume, cancel, save, resize, set, drain
void AddResultCommands(Commands& commands);    // checkpoints, fetch
void AddParamCommand(Commands& commands);

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_CLUSTER_COMMANDS_H_
