// zerod-worker: one for each device.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "host/flags/program_flags.h"
#include "host/standard_streams.h"
#include "host/subprocess.h"
#include "storage/objects/s3.h"
#include "worker/agent/agent.h"
#include "worker/tasks/run_task.h"

namespace zerod {
namespace {

struct Flags {
  std::string coordinator;
  std::string credentials;
  std::string name = DefaultWorkerName();
  OfferFlags offer{.rank_program = SiblingProgram("zerod-rank")};
  bool any_path = false;
  bool list_devices = false;
};

void AddFlags(CLI::App& app, Flags& flags) {
  app.add_option("--coordinator", flags.coordinator, "The coordinator's address")
      ->type_name("HOST:PORT")
      ->envname(kCoordinatorVariable)
      ->required();
  app.add_option("--credentials", flags.credentials,
                 "The worker folder from `zerod credentials` (default: ZEROD_CREDENTIALS, or only "
                 "the token in ZEROD_TOKEN)")
      ->type_name("DIR");
  CLI::Option* any_path =
      app.add_flag("--any-path", flags.any_path,
                   "Let jobs read and write any path, instead of limiting them with --root");
  app.add_option("--root", flags.offer.roots,
                 "Folder, or s3://BUCKET/PREFIX, in which jobs may read and write; repeatable")
      ->type_name("DIR")
      ->excludes(any_path)
      ->allow_extra_args(false);
  app.add_option("--read-root", flags.offer.read_roots,
                 "Folder in which jobs may only read; repeatable")
      ->type_name("DIR")
      ->excludes(any_path)
      ->allow_extra_args(false);
  app.add_option("--name", flags.name,
                 "The worker's name in lists and messages (default: HOST-PID-xxxx)")
      ->type_name("NAME");
  app.add_option("--device", flags.offer.device,
                 "Device to train on (default: auto, which prefers GPUs)")
      ->type_name("auto|cpu|cuda|cuda:N");
  app.add_option("--rank-program", flags.offer.rank_program,
                 "Training program to run, instead of zerod-rank")
      ->type_name("PATH");
  app.add_flag("--allow-python", flags.offer.allow_python,
               "Run the Python scripts that people submit, within the roots");
  app.add_flag("--no-query", flags.offer.no_query,
               "Do not ask the rank program for its models and GPUs: assume the built-in models, "
               "on the CPU or on the given cuda:N");
  app.add_flag("--list-devices", flags.list_devices,
               "Print the devices that --device allows, and exit");
}

absl::Status Run(const Flags& flags, StopSignals& signals) {
  if (flags.offer.roots.empty() && !flags.any_path) {
    return absl::InvalidArgumentError("--root is required: a folder where jobs may read and write");
  }
  AgentOptions options{.name = flags.name};
  ZEROD_ASSIGN_OR_RETURN(options.coordinator,
                         EndpointFromEnvironment(flags.coordinator, flags.credentials));
  ZEROD_ASSIGN_OR_RETURN(options.offer, Offer::Make(flags.offer));
  if (flags.list_devices) {
    for (const std::string& device : options.offer.devices) absl::PrintF("%s\n", device);
    return absl::OkStatus();
  }
  options.on_registered = [&flags] {
    PrintWithoutWaiting(STDOUT_FILENO,
                        absl::StrCat(flags.name, " joined ", flags.coordinator, "\n"));
  };
  return RunAgent(options, signals);
}

// The threads of tasks that were given up may still be at work, so no global may be destroyed.
[[noreturn]] void Exit(int status) {
  std::fflush(nullptr);
  AwaitPrinted();
  std::_Exit(status);
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  zerod::ReserveStandardDescriptors();
  zerod::UseS3();
  if (argc == 5 && std::string_view(argv[1]) == zerod::kRunTaskFlag) {
    zerod::Exit(zerod::RunTask(argv[2], argv[3], argv[4]));
  }
  std::vector<int> stops = {SIGHUP, SIGTERM, SIGQUIT};
  // A parent that has Ctrl-C ignored here deals with it itself.
  if (std::signal(SIGINT, SIG_IGN) != SIG_IGN) stops.push_back(SIGINT);
  zerod::StopSignals& signals = zerod::StopSignals::Install(stops);
  std::signal(SIGPIPE, SIG_IGN);  // It goes on when the reader of its messages has left.
  zerod::Flags flags;
  CLI::App app("Joins a coordinator, and runs its jobs on one device.");
  zerod::AddProgramFlags(app, "zerod-worker");
  zerod::AddFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const absl::Status status = zerod::Run(flags, signals);
  if (status.ok() && signals.received() != 0) signals.Die();
  if (status.ok()) zerod::Exit(0);
  zerod::PrintWithoutWaiting(STDERR_FILENO, absl::StrCat("zerod-worker: ", status.message(), "\n"));
  zerod::Exit(absl::IsInvalidArgument(status) ? 2 : 1);
}
