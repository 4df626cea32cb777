// zerod completion.

#include <cerrno>
#include <cstdio>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "client/commands/commands.h"
#include "client/terminal/console.h"
#include "core/status_macros.h"
#include "host/flags/completion.h"
#include "host/flags/program_flags.h"
#include "host/subprocess.h"

namespace zerod {
namespace {

using Writer = std::string (*)(const CommandLineInfo&);

std::map<std::string, Writer> Writers() {
  return {{"bash", BashCompletion}, {"zsh", ZshCompletion}, {"fish", FishCompletion}};
}

absl::StatusOr<std::vector<FlagInfo>> AskForFlags(const std::string& command) {
  ZEROD_ASSIGN_OR_RETURN(
      const std::unique_ptr<Subprocess> process,
      Subprocess::Start(
          {.argv = {SiblingProgram("zerod"), command, kListFlagsFlag}, .pipe_stdout = true}));
  std::vector<FlagInfo> flags;
  while (true) {
    const absl::StatusOr<std::string> line = process->ReadLine(absl::InfiniteDuration());
    if (!line.ok()) break;
    flags.push_back(ParseFlagLine(*line));
  }
  const ExitStatus exit = process->Wait(absl::InfiniteDuration()).value_or(ExitStatus());
  if (exit.code == 0 && exit.signal == 0) return flags;
  return absl::InternalError(
      absl::StrCat("`zerod ", command, " ", kListFlagsFlag, "` ", exit.Describe()));
}

absl::Status PrintScript(const CLI::App& root, Writer write) {
  CommandLineInfo line{.flags = ListFlags(root)};
  for (const CLI::App* app : root.get_subcommands(/*filter=*/{})) {
    CommandInfo& command = line.commands.emplace_back(app->get_name(), app->get_description());
    ZEROD_ASSIGN_OR_RETURN(command.flags,
                           app->get_prefix_command() ? AskForFlags(command.name) : ListFlags(*app));
  }
  if (std::fputs(write(line).c_str(), stdout) >= 0 && std::fflush(stdout) == 0) {
    return absl::OkStatus();
  }
  return absl::ErrnoToStatus(errno, "cannot write the script");
}

}  // namespace

void AddCompletionCommand(Commands& commands, const CLI::App& root) {
  const auto run = [&root](const std::string& shell, StopSignals& /*signals*/) {
    const absl::Status status = PrintScript(root, Writers().at(shell));
    if (status.ok()) return kExitDone;
    Console().Note(status.message());
    return kExitFailed;
  };
  auto [app, shell] =
      commands.Add<std::string>("completion", "Print a tab-completion script for a shell", run);
  app.add_option("SHELL", shell, "The shell to complete in")
      ->type_name("bash|zsh|fish")
      ->check([](const std::string& name) -> std::string {
        return Writers().contains(name) ? "" : "'" + name + "' is not bash, zsh or fish";
      })
      ->required();
}

}  // namespace zerod
