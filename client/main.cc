// zerod: the command line.

#include <csignal>
#include <cstdio>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "client/commands.h"
#include "client/export.h"
#include "client/steer.h"
#include "client/train_command.h"
#include "worker/prepare/flag_types.h"

namespace zerod {
namespace {

class CommandLine final : public Commands {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "zerod " ZEROD_VERSION);
    app_.get_formatter()->column_width(36);
    app_.require_subcommand(0, 1);

    group_ = "On this machine";
    AddTrainCommand(*this);
    AddExportCommand(*this);

    group_ = "On a cluster";
    AddSteeringCommands(*this);
  }

  int Run(int argc, char** argv, StopSignals& signals) {
    try {
      app_.parse(argc, argv);
      if (app_.get_subcommands().empty()) throw CLI::RequiredError("A command, such as train,");
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      const auto chosen = app_.get_subcommands();
      absl::FPrintF(stderr, "zerod: %s. See `zerod %s--help`.\n", DescribeParseError(app_, error),
                    chosen.empty() ? "" : chosen[0]->get_name() + " ");
      return kExitBadInput;
    }
    return runs_.at(app_.get_subcommands()[0]->get_name())(signals);
  }

 private:
  CLI::App& AddCommand(const std::string& name, const std::string& help,
                       std::function<int(StopSignals&)> run) override {
    runs_[name] = std::move(run);
    return *app_.add_subcommand(name, help)->group(group_);
  }

  std::map<std::string, std::function<int(StopSignals&)>> runs_;
  CLI::App app_{"Trains a model on several workers, with ZeRO.", "zerod"};
  std::string group_;
};

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  zerod::StopSignals& signals = zerod::StopSignals::Install({SIGINT, SIGTERM});
  std::signal(SIGPIPE, SIG_IGN);  // A job goes on when the reader of its progress has left.
  return zerod::CommandLine().Run(argc, argv, signals);
}
