// zerod serve and zerod worker. Their flags are those of zerod-server and zerod-worker.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "client/cluster_commands.h"
#include "client/console.h"
#include "worker/agent/subprocess.h"

namespace zerod {
namespace {

using Words = std::vector<std::string>;

bool HasFlag(const Words& words, const std::string& flag) {
  return std::ranges::any_of(
      words, [&](const std::string& word) { return word == flag || word.starts_with(flag + "="); });
}

// Returns only if it cannot.
int Become(const std::string& program, Words words) {
  words.insert(words.begin(), SiblingProgram(program));
  std::vector<char*> argv(words.size() + 1, nullptr);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  execv(argv[0], argv.data());
  Console().Note(absl::ErrnoToStatus(errno, "cannot run " + words[0]).message());
  return kExitFailed;
}

int Serve(const Words& words, StopSignals& /*signals*/) { return Become("zerod-server", words); }

int Work(const Words& words, StopSignals& /*signals*/) {
  if (HasFlag(words, "--help") || HasFlag(words, "-h")) return Become("zerod-worker", words);
  // With none, zerod-worker would let a job use any path, as the workers of `train` do.
  if (!HasFlag(words, "--root")) {
    Console().Note("--root is required: a folder in which jobs may read and write.");
    return kExitBadInput;
  }
  return Become("zerod-worker", words);
}

}  // namespace

void AddDaemonCommands(Commands& commands) {
  commands.AddUnparsed("serve", "Run a cluster's coordinator", Serve);
  commands.AddUnparsed("worker", "Join a coordinator with this machine's devices", Work);
}

}  // namespace zerod
