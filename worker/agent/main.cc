// zerod-worker: one for each device.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "worker/agent/agent.h"
#include "worker/agent/subprocess.h"

namespace zerod {
namespace {

std::string DefaultName() {
  char host[256] = "";
  gethostname(host, sizeof host - 1);
  return absl::StrFormat("%s-%d", host, getpid());
}

absl::Status Run(AgentOptions& options, StopSignals& signals) {
  ZEROD_ASSIGN_OR_RETURN(options.coordinator.token, TokenFromEnvironment());
  options.on_registered = [&options] {
    absl::PrintF("%s joined %s\n", options.name, options.coordinator.address);
    std::fflush(stdout);
  };
  return RunAgent(options, signals);
}

}  // namespace
}  // namespace zerod

int main(int argc, char** argv) {
  std::vector<int> stops = {SIGTERM, SIGQUIT};
  // A parent that has Ctrl-C ignored here deals with it itself.
  if (std::signal(SIGINT, SIG_IGN) != SIG_IGN) stops.push_back(SIGINT);
  zerod::StopSignals& signals = zerod::StopSignals::Install(stops);
  zerod::AgentOptions options{.name = zerod::DefaultName(),
                              .rank_program = zerod::SiblingProgram("zerod-rank")};
  CLI::App app("zerod's worker. It takes the coordinator's token from ZEROD_TOKEN.");
  app.add_option("--coordinator", options.coordinator.address, "HOST:PORT, on loopback")
      ->envname(zerod::kCoordinatorVariable)
      ->required();
  app.add_option("--name", options.name, "What messages call this worker (default: HOST-PID)");
  app.add_option("--root", options.roots, "Where its jobs' files may lie; repeatable")
      ->check(CLI::ExistingDirectory)
      ->allow_extra_args(false);
  app.add_option("--rank-program", options.rank_program, "What it runs for a job")
      ->capture_default_str();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const absl::Status status = zerod::Run(options, signals);
  if (status.ok()) signals.Die();
  absl::FPrintF(stderr, "zerod-worker: %s\n", status.message());
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
