// zerod: the command line.

#include <csignal>
#include <cstdio>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "client/commands/commands.h"
#include "client/terminal/page.h"
#include "host/flags/flag_types.h"
#include "host/flags/program_flags.h"
#include "host/standard_streams.h"

namespace zerod {
namespace {

class CommandLine final : public Commands {
 public:
  CommandLine() {
    AddProgramFlags(app_, "zerod");
    app_.get_formatter()->column_width(36);
    app_.require_subcommand(0, 1);

    group_ = "On this machine";
    AddTrainCommand(*this);
    AddRunCommand(*this);
    AddPlanCommand(*this);
    AddExportCommand(*this);
    AddSelftestCommand(*this);
    AddCompletionCommand(*this, app_);

    group_ = "Running a cluster";
    AddCredentialsCommand(*this);
    AddDaemonCommands(*this);

    group_ = "Using a cluster, or steering a running `zerod train`";
    AddSubmitCommand(*this);
    AddReportCommands(*this);
    AddWatchCommands(*this);
    AddSteeringCommands(*this);
    AddResultCommands(*this);
    AddParamCommand(*this);
  }

  int Run(int argc, char** argv, StopSignals& signals) {
    if (argc > 1 && unparsed_.contains(argv[1])) {
      return unparsed_[argv[1]](std::vector<std::string>(argv + 2, argv + argc), signals);
    }
    try {
      app_.parse(argc, argv);
      if (app_.get_subcommands().empty()) throw CLI::RequiredError("A command, such as train,");
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      const auto chosen = app_.get_subcommands();
      absl::FPrintF(stderr, "zerod: %s. See `zerod %s--help`.\n",
                    Printable(DescribeParseError(app_, error)),
                    chosen.empty() ? "" : chosen[0]->get_name() + " ");
      return kExitBadInput;
    }
    return runs_.at(app_.get_subcommands()[0]->get_name())(signals);
  }

 private:
  void AddUnparsed(const std::string& name, const std::string& help, UnparsedRun run) override {
    unparsed_[name] = std::move(run);
    AddCommand(name, help, [this, name](StopSignals& signals) {
      return unparsed_[name]({}, signals);
    }).prefix_command();
  }

  CLI::App& AddCommand(const std::string& name, const std::string& help,
                       std::function<int(StopSignals&)> run) override {
    runs_[name] = std::move(run);
    return *app_.add_subcommand(name, help)->group(group_);
  }

  std::map<std::string, std::function<int(StopSignals&)>> runs_;
  std::map<std::string, UnparsedRun> unparsed_;
  CLI::App app_{"Trains a model on several workers, with ZeRO.", "zerod"};
  std::string group_;
};

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  zerod::ReserveStandardDescriptors();
  zerod::StopSignals& signals = zerod::StopSignals::Install({SIGHUP, SIGINT, SIGTERM});
  std::signal(SIGPIPE, SIG_IGN);  // A job goes on when the reader of its progress has left.
  return zerod::CommandLine().Run(argc, argv, signals);
}
