#include "client/commands/worker_group.h"

#include <algorithm>
#include <csignal>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/commands/commands.h"
#include "client/terminal/console.h"
#include "host/standard_streams.h"
#include "host/subprocess.h"

namespace zerod {
namespace {

using Words = std::vector<std::string>;

// Removes the flag from `words`, and returns its value.
std::string TakeFlag(Words& words, const std::string& flag) {
  std::string value;
  for (auto word = words.begin(); word != words.end();) {
    if (word->starts_with(flag + "=")) {
      value = word->substr(flag.size() + 1);
      word = words.erase(word);
    } else if (*word == flag && word + 1 != words.end()) {
      value = word[1];
      word = words.erase(word, word + 2);
    } else {
      ++word;
    }
  }
  return value;
}

class Member {
 public:
  Member(std::string device, Words argv) : device_(std::move(device)), argv_(std::move(argv)) {}

  // Returns its exit status once it has left for good.
  std::optional<int> Tend(const StopSignals& signals, Console& console) {
    const bool stopping = signals.received() != 0;
    if (!process_ && !end_) Start(stopping, console);
    if (!process_) return end_;
    // A terminal signals the whole group too, and a second SIGINT would be urgent.
    if (const int signal = signals.urgent() ? SIGQUIT : SIGTERM;
        stopping && std::exchange(sent_, signal) != signal) {
      process_->Signal(signal);
    }
    const std::optional<ExitStatus> exit = process_->Wait(absl::ZeroDuration());
    if (!exit) return end_;
    process_.reset();
    if (stopping || exit->signal == 0 || exit->signal == SIGTERM) {
      end_ = std::min(exit->code, kExitBadInput);
    } else {
      console.Note(
          absl::StrCat("the worker of ", device_, " ", exit->Describe(), ". Starting it again."));
      next_start_ = absl::Now() + absl::Seconds(1);
    }
    return end_;
  }

 private:
  void Start(bool stopping, Console& console) {
    if (stopping) end_ = kExitDone;
    if (stopping || absl::Now() < next_start_) return;
    absl::StatusOr<std::unique_ptr<Subprocess>> started = Subprocess::Start(
        {.argv = argv_, .share_output = true, .ignored_signals = {SIGHUP, SIGINT}});
    if (started.ok()) {
      process_ = *std::move(started);
    } else {
      console.Note(started.status().message());
      end_ = kExitFailed;
    }
  }

  std::string device_;
  Words argv_;
  std::unique_ptr<Subprocess> process_;
  absl::Time next_start_;
  int sent_ = 0;
  std::optional<int> end_;
};

}  // namespace

int RunWorkerGroup(Words words, const Words& devices, StopSignals& signals) {
  Console console(Console::kOwn);
  const StopSignals::Handler pass_on(signals, [] {});
  TakeFlag(words, "--device");
  const std::string name = TakeFlag(words, "--name");
  std::vector<Member> members;
  for (const std::string& device : devices) {
    Words argv = {SiblingProgram("zerod-worker"), "--device", device};
    if (!name.empty()) argv.push_back(absl::StrCat("--name=", name, "-", members.size()));
    argv.insert(argv.end(), words.begin(), words.end());
    members.emplace_back(device, std::move(argv));
  }
  for (;; absl::SleepFor(absl::Milliseconds(100))) {
    int worst = kExitDone;
    bool all_left = true;
    for (Member& member : members) {
      const std::optional<int> end = member.Tend(signals, console);
      all_left = all_left && end.has_value();
      worst = std::max(worst, end.value_or(kExitDone));
    }
    if (!all_left) continue;
    if (signals.received() != 0) signals.Die();
    AwaitPrinted();
    return worst;
  }
}

}  // namespace zerod
