// zerod import. DeepSpeed's files are PyTorch's, so python/zerod/import_command.py reads them.

#include <csignal>
#include <string>

#include "CLI/CLI.hpp"
#include "client/commands/commands.h"
#include "client/terminal/console.h"
#include "host/gpu.h"
#include "host/python.h"
#include "host/subprocess.h"

namespace zerod {
namespace {

struct ImportOptions {
  std::string source;
  std::string out;
};

int Import(const ImportOptions& options, StopSignals& signals) {
  const auto process = Subprocess::Start(
      {.argv = PythonCommand({"-m", "zerod.import_command", options.source, options.out}),
       .environment = {{kVisibleGpusVariable, ""}, {"PYTHONSAFEPATH", "1"}},
       .share_output = true});
  if (!process.ok()) {
    Console().Note(process.status().message());
    return kExitFailed;
  }
  const StopSignals::Handler handler(signals, [&] { (*process)->Signal(SIGKILL); });
  const ExitStatus exit = (*process)->Wait(absl::InfiniteDuration()).value();
  if (signals.received() != 0) signals.Die();
  if (exit.signal != 0) Console().Note("Python " + exit.Describe());
  return exit.signal == 0 && exit.code <= kExitBadInput ? exit.code : kExitFailed;
}

}  // namespace

void AddImportCommand(Commands& commands) {
  auto [app, options] = commands.Add<ImportOptions>(
      "import", "Turn a DeepSpeed checkpoint into one of zerod's", Import);
  app.add_option("DEEPSPEED_CHECKPOINT", options.source,
                 "A folder such as global_step500, or the one with the file `latest`")
      ->type_name("")
      ->required();
  app.add_option("--out", options.out, "Folder of checkpoints to add it to")
      ->type_name("DIR")
      ->required();
  app.footer("Example:\n  zerod import output/checkpoint-500 --out run/checkpoints");
}

}  // namespace zerod
