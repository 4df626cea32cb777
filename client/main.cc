// zerod: the command line.

#include <algorithm>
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
#include "job/prepare/job_file.h"
#include "storage/objects/s3.h"

namespace zerod {
namespace {

class CommandLine final : public Commands {
 public:
  CommandLine() {
    AddProgramFlags(app_, "zerod");
    app_.footer(
        "Example:\n  zerod train --model MODEL --data chats.jsonl --out run\n\n"
        "`zerod COMMAND --help` lists a command's flags.");
    app_.require_subcommand(0, 1);

    group_ = "On this machine";
    AddTrainCommand(*this);
    AddEvalCommand(*this);
    AddRunCommand(*this);
    AddPlanCommand(*this);
    AddExportCommand(*this);
    AddImportCommand(*this);
    AddSelftestCommand(*this);
    AddCompletionCommand(*this, app_);

    group_ = "Running a cluster";
    AddCredentialsCommand(*this);
    AddDaemonCommands(*this);
    AddAdministrationCommands(*this);

    group_ = "Using a cluster, or steering a running `zerod train`";
    AddSubmitCommand(*this);
    AddReportCommands(*this);
    AddWatchCommands(*this);
    AddSteeringCommands(*this);
    AddResultCommands(*this);
    AddParamCommand(*this);
    AddDeleteCommand(*this);
  }

  int Run(int argc, char** argv, StopSignals& signals) {
    if (argc > 1 && unparsed_.contains(argv[1])) {
      return unparsed_[argv[1]](std::vector<std::string>(argv + 2, argv + argc), signals);
    }
    try {
      app_.parse(ReversedWords(argc, argv));
      if (app_.get_subcommands().empty()) throw CLI::RequiredError("A command, such as train,");
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      const std::string why = Printable(DescribeParseError(app_, error));
      absl::FPrintF(stderr, "zerod: %s%s See `zerod %s--help`.\n", why,
                    why.ends_with('?') || why.ends_with('.') ? "" : ".",
                    argc > 1 && runs_.contains(argv[1]) ? std::string(argv[1]) + " " : "");
      return kExitBadInput;
    }
    return runs_.at(app_.get_subcommands()[0]->get_name())(signals);
  }

 private:
  // As CLI11 takes them, with those of a job file.
  std::vector<std::string> ReversedWords(int argc, char** argv) const {
    std::vector<std::string> words(argv + std::min(argc, 2), argv + argc);
    if (argc < 2) return words;
    if (const CLI::App* command = app_.get_subcommand_no_throw(argv[1])) {
      absl::StatusOr<std::vector<std::string>> all = WithJobFile(*command, std::move(words));
      if (!all.ok()) throw CLI::ValidationError(std::string(all.status().message()));
      words = *std::move(all);
    }
    std::ranges::reverse(words);
    words.emplace_back(argv[1]);
    return words;
  }

  void AddUnparsed(const std::string& name, const std::string& help, UnparsedRun run) override {
    unparsed_[name] = std::move(run);
    AddCommand(name, help, [this, name](StopSignals& signals) {
      return unparsed_[name]({}, signals);
    }).prefix_command();
  }

  CLI::App& AddCommand(const std::string& name, const std::string& help,
                       std::function<int(StopSignals&)> run) override {
    runs_[name] = std::move(run);
    return *app_.add_subcommand(name, help)->group(group_)->footer("");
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
  zerod::UseS3();
  zerod::StopSignals& signals = zerod::StopSignals::Install({SIGHUP, SIGINT, SIGTERM});
  std::signal(SIGPIPE, SIG_IGN);  // A job goes on when the reader of its progress has left.
  return zerod::CommandLine().Run(argc, argv, signals);
}
