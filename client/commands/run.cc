// zerod run: its own flags, and those that people have in their commands for other launchers.

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/commands/commands.h"
#include "client/commands/script_flags.h"
#include "client/local/run_script.h"
#include "client/local/train.h"
#include "host/flags/flag_types.h"
#include "host/gpu.h"
#include "host/subprocess.h"

namespace zerod {
namespace {

struct RunOptions {
  TrainOptions train;
  ScriptFlags script;
  std::vector<std::string> gpus;  // From --include.
  std::vector<std::string> needless;
};

constexpr char kOneMachine[] = "`zerod run` uses this machine alone. For more, use `zerod submit`";

void AddLauncherFlags(CLI::App& app, RunOptions& options) {
  const std::string group = "Of deepspeed and torchrun";
  AddWhole(app, "--num_gpus,--num_accelerators,--nproc_per_node,--nproc-per-node",
           options.train.workers, 1, "Other names for --workers", kMostLocalWorkers)
      ->excludes("--workers")
      ->group(group);
  AddValue(app, "-i,--include", "localhost:N,...", "The GPUs to use, each with a worker",
           [&options](std::string_view text) {
             if (!absl::ConsumePrefix(&text, "localhost:") || text.empty() ||
                 text.find_first_not_of("0123456789,") != std::string_view::npos) {
               throw CLI::ValidationError("--include",
                                          absl::StrCat("give localhost:N,N. ", kOneMachine));
             }
             setenv(kVisibleGpusVariable, std::string(text).c_str(), /*overwrite=*/1);
             options.gpus = absl::StrSplit(text, ',', absl::SkipEmpty());
           })
      ->group(group);
  AddValue(app, "--num_nodes,--nnodes", "1", "Only 1", [](const std::string& text) {
    if (text != "1") throw CLI::ValidationError("--num_nodes", kOneMachine);
  })->group(group);
  AddValue(app, "-H,--hostfile", "FILE", "Refused: use `zerod submit`", [](const std::string&) {
    throw CLI::ValidationError("--hostfile", kOneMachine);
  })->group(group);
  const std::string help = "No effect: the ranks meet through the coordinator";
  for (const std::string name : {"--master_addr", "--master_port", "--node_rank"}) {
    const std::string dashed = absl::StrReplaceAll(name, {{"_", "-"}});
    AddValue(app, absl::StrCat(name, ",", dashed), "X", help, [&options, name](const std::string&) {
      options.needless.push_back(name);
    })->group(group);
  }
  app.add_flag("--standalone", "As it always is")->group(group);
}

int Run(const RunOptions& options, StopSignals& signals) {
  Console console(Console::kOwn);
  const ScriptSpec script = options.script.Spec();
  TrainOptions train = options.train;
  train.rank_program = SiblingProgram("zerod-rank");
  if (!options.gpus.empty()) train.workers = train.workers.value_or(options.gpus.size());
  if (int threads = 0; absl::SimpleAtoi(Variable("OMP_NUM_THREADS"), &threads) && threads > 0) {
    train.threads = train.threads.value_or(threads);
  }
  if (train.out.empty()) {
    train.out = absl::StrCat(
        "zerod-runs/", std::filesystem::path(script.name()).stem().native(),
        absl::FormatTime("-%Y%m%d-%H%M%S-", absl::Now(), absl::LocalTimeZone()), getpid());
  }
  for (const std::string& flag : options.needless) {
    console.Note(flag + " has no effect: the ranks meet through the coordinator");
  }
  const absl::Status status = RunScript(script, train, signals, console);
  return ExitAfterLocalJob(status, signals, console);
}

}  // namespace

void AddRunCommand(Commands& commands) {
  auto [app, options] = commands.Add<RunOptions>(
      "run", "Run a Python script on this machine, with zerod standing in for DeepSpeed", Run);
  options.script.AddTo(app);
  app.get_option("SCRIPT")->required();
  AddWhole(app, "--workers", options.train.workers, 1,
           "Copies of the script (default: one for each GPU, or 2 on CPUs)", kMostLocalWorkers);
  AddText(app, "--out", options.train.out, "DIR",
          "Folder for the metrics and logs (default: a new one in zerod-runs/)");
  AddWhole(app, "--threads", options.train.threads, 1,
           "Threads of each worker (default: OMP_NUM_THREADS, or its share of the cores)");
  app.add_option("--device", options.train.device,
                 "Device to train on (default: auto, which prefers GPUs)")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}).description(""))
      ->type_name("auto|cpu|cuda");
  AddLeaseFlag(app, options.train.lease.length);
  AddLauncherFlags(app, options);
}

}  // namespace zerod
