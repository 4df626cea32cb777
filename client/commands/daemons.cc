// zerod serve, worker and selftest, which are programs of their own, with their own flags.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "client/commands/commands.h"
#include "client/commands/worker_group.h"
#include "client/terminal/console.h"
#include "host/flags/program_flags.h"
#include "host/subprocess.h"

namespace zerod {
namespace {

using Words = std::vector<std::string>;

// Returns only if it cannot.
int Become(const std::string& program, Words words) {
  words.insert(words.begin(), SiblingProgram(program));
  std::vector<char*> argv(words.size() + 1, nullptr);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  execv(argv[0], argv.data());
  const int error = errno;  // Making a Console changes it.
  Console().Note(absl::ErrnoToStatus(error, "cannot run " + words[0]).message());
  return kExitFailed;
}

int Serve(const Words& words, StopSignals& /*signals*/) { return Become("zerod-server", words); }

// Nothing if zerod-worker finds a flag wrong, which it then says itself.
Words ListDevices(Words words) {
  words.insert(words.begin(), {SiblingProgram("zerod-worker"), "--list-devices"});
  const auto process = Subprocess::Start({.argv = std::move(words), .pipe_stdout = true});
  Words devices;
  while (process.ok()) {
    absl::StatusOr<std::string> line = (*process)->ReadLine(absl::InfiniteDuration());
    if (!line.ok()) break;
    devices.push_back(*std::move(line));
  }
  return devices;
}

int Work(const Words& words, StopSignals& signals) {
  const auto only_prints = [](const std::string& word) {
    return word == "--help" || word == "-h" || word == "--list-devices" || word == "--version" ||
           word == kListFlagsFlag;
  };
  const Words devices = std::ranges::any_of(words, only_prints) ? Words() : ListDevices(words);
  if (devices.size() > 1) return RunWorkerGroup(words, devices, signals);
  return Become("zerod-worker", words);
}

}  // namespace

void AddDaemonCommands(Commands& commands) {
  commands.AddUnparsed("serve", "Run a cluster's coordinator", Serve);
  commands.AddUnparsed("worker", "Join a coordinator with this machine's devices", Work);
}

void AddSelftestCommand(Commands& commands) {
  commands.AddUnparsed(
      "selftest", "Check this machine's devices, and print a report",
      [](const Words& words, StopSignals&) { return Become("zerod-selftest", words); });
}

}  // namespace zerod
