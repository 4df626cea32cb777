// The commands of `zerod`. Each declares its flags in its own file.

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

}  // namespace zerod

#endif  // ZEROD_CLIENT_COMMANDS_COMMANDS_H_
