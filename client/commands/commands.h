// The commands of `zerod`. Each declares its flags in its own file. See docs/cli.md.

#ifndef ZEROD_CLIENT_COMMANDS_COMMANDS_H_
#define ZEROD_CLIENT_COMMANDS_COMMANDS_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "host/stop_signals.h"

namespace CLI {
class App;
}  // namespace CLI

namespace zerod {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitBadInput = 2;

class Commands {
 public:
  template <typename Options>
  struct Command {
    CLI::App& app;
    Options& options;
  };

  using UnparsedRun = std::function<int(const std::vector<std::string>&, StopSignals&)>;

  virtual ~Commands() = default;

  // The caller then ties the flags of `app` to `options`. If the command is chosen, `run` gets
  // those and returns the exit status.
  template <typename Options>
  Command<Options> Add(const std::string& name, const std::string& help,
                       const std::function<int(const Options&, StopSignals&)>& run) {
    const auto options = std::make_shared<Options>();
    return {AddCommand(name, help,
                       [options, run](StopSignals& signals) { return run(*options, signals); }),
            *options};
  }

  // For a command that takes the words after its name as they are.
  virtual void AddUnparsed(const std::string& name, const std::string& help, UnparsedRun run) = 0;

 private:
  virtual CLI::App& AddCommand(const std::string& name, const std::string& help,
                               std::function<int(StopSignals&)> run) = 0;
};

// On this machine.
void AddTrainCommand(Commands& commands);
void AddEvalCommand(Commands& commands);
void AddRunCommand(Commands& commands);
void AddPlanCommand(Commands& commands);
void AddExportCommand(Commands& commands);
void AddImportCommand(Commands& commands);
void AddSelftestCommand(Commands& commands);
// `root` has the commands. A prefix command among them is another program, with AddProgramFlags().
void AddCompletionCommand(Commands& commands, const CLI::App& root);

// Running a cluster.
void AddCredentialsCommand(Commands& commands);
void AddDaemonCommands(Commands& commands);          // serve, worker
void AddAdministrationCommands(Commands& commands);  // users, backup

// Using a cluster.
void AddSubmitCommand(Commands& commands);
void AddReportCommands(Commands& commands);    // jobs, workers, status
void AddWatchCommands(Commands& commands);     // watch, wait, logs
void AddSteeringCommands(Commands& commands);  // pause, resume, cancel, save, resize, set, drain
void AddResultCommands(Commands& commands);    // checkpoints, fetch
void AddParamCommand(Commands& commands);
void AddDeleteCommand(Commands& commands);

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_COMMANDS_H_
