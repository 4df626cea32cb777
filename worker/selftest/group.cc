#include "worker/selftest/group.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <future>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "host/subprocess.h"

namespace zerod::selftest {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Task, kind, device, link, collectives, training, rank, size,
                                   store)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fact, name, value)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CheckResult, name, outcome, detail, figures)

namespace {

using Json = nlohmann::json;
using Outcome = CheckResult::Outcome;

// Sets a child's lines apart from what its libraries print.
constexpr std::string_view kMark = "zerod-selftest says ";
constexpr absl::Duration kTurn = absl::Milliseconds(250);

void Say(const char* kind, const Json& content) {
  const Json message = Json::array({kind, content});
  absl::PrintF("%s%s\n", kMark, message.dump(-1, ' ', false, Json::error_handler_t::replace));
  std::fflush(stdout);
}

class Child {
 public:
  Child(absl::Duration timeout, std::atomic<bool>& group_failed)
      : timeout_(timeout), group_failed_(group_failed) {}

  GroupResult Run(const Task& task, int store) {
    std::error_code ignored;
    auto process =
        Subprocess::Start({.argv = {std::filesystem::read_symlink("/proc/self/exe", ignored),
                                    std::string(kTaskFlag), Json(task).dump()},
                           .pipe_stdout = true,
                           .descriptors = {store}});
    if (!process.ok()) {
      Fail(process.status().ToString());
      return result_;
    }
    Follow(**process);
    (*process)->Signal(SIGKILL);
    // One that is stuck in a driver cannot be killed, and its destructor would wait for it.
    if (!(*process)->Wait(timeout_)) std::ignore = process->release();
    return result_;
  }

 private:
  void Follow(Subprocess& process) {
    for (absl::Duration silence; silence < timeout_;) {
      const absl::StatusOr<std::string> line = process.ReadLine(kTurn);
      if (line.ok()) {
        if (Hear(*line)) silence = absl::ZeroDuration();
        continue;
      }
      if (absl::IsOutOfRange(line.status())) {
        if (const std::optional<ExitStatus> exit = process.Wait(kTurn)) {
          if (exit->code != 0 || exit->signal != 0 || !running_.empty()) {
            Fail("the process " + exit->Describe());
          }
          return;
        }
      } else if (group_failed_) {
        return;
      }
      silence += kTurn;
    }
    Fail(absl::StrCat("no answer for ", absl::FormatDuration(timeout_), " (--timeout)"));
  }

  // Returns whether the line is a sign of progress.
  bool Hear(const std::string& line) {
    const size_t mark = line.find(kMark);
    const Json message = Json::parse(
        mark == std::string::npos ? "" : line.substr(mark + kMark.size()), nullptr, false);
    if (!message.is_array()) {
      absl::FPrintF(stderr, "%s\n", line);  // Such as NCCL_DEBUG's.
      return false;
    }
    started_ = true;
    if (message[0] == "fact") {
      result_.facts.push_back(message[1].get<Fact>());
    } else if (message[0] == "beginning") {
      running_ = message[1].get<std::string>();
    } else {
      result_.checks.push_back(message[1].get<CheckResult>());
      running_.clear();
    }
    return true;
  }

  void Fail(const std::string& why) {
    group_failed_ = true;
    if (running_.empty() && started_) {
      result_.checks.push_back({"ending", Outcome::kFailed, why});
    } else {
      result_.checks.push_back({started_ ? running_ : "starting", Outcome::kFailed,
                                why + "; the checks after this one did not run"});
    }
  }

  absl::Duration timeout_;
  std::atomic<bool>& group_failed_;
  bool started_ = false;
  std::string running_;
  GroupResult result_;
};

// A failure replaces what was there, or joins another. Figures are the first child's.
void Merge(const CheckResult& check, std::vector<CheckResult>& merged) {
  const auto known = std::ranges::find(merged, check.name, &CheckResult::name);
  if (known == merged.end()) {
    merged.push_back(check);
  } else if (check.outcome == Outcome::kFailed && known->outcome == Outcome::kFailed) {
    absl::StrAppend(&known->detail, "\n", check.detail);
  } else if (check.outcome == Outcome::kFailed) {
    *known = check;
  }
}

}  // namespace

Task ParseTask(std::string_view text) { return Json::parse(text).get<Task>(); }

GroupResult RunGroup(std::vector<Task> tasks, absl::Duration timeout) {
  // A file with no name: no port is opened for it, and nothing stays, however this process ends.
  const int store = memfd_create("zerod-selftest", MFD_CLOEXEC);
  if (store < 0) {
    return {{}, {{"starting", Outcome::kFailed, absl::ErrnoToStatus(errno, "memfd").ToString()}}};
  }
  const absl::Cleanup close_store = [store] { close(store); };

  std::atomic<bool> failed = false;
  std::vector<std::future<GroupResult>> children;
  children.reserve(tasks.size());
  for (Task& task : tasks) {
    task.rank = static_cast<int>(children.size());
    task.size = static_cast<int>(tasks.size());
    task.store = absl::StrCat("/proc/self/fd/", store);
    children.push_back(
        std::async(std::launch::async, [&] { return Child(timeout, failed).Run(task, store); }));
  }

  GroupResult merged;
  for (const Task& task : tasks) {
    GroupResult result = children[task.rank].get();
    merged.facts.insert(merged.facts.end(), result.facts.begin(), result.facts.end());
    for (CheckResult& check : result.checks) {
      if (task.size > 1 && check.outcome == Outcome::kFailed) {
        check.detail = absl::StrCat("rank ", task.rank, " (", task.device, "): ", check.detail);
      }
      Merge(check, merged.checks);
    }
  }
  return merged;
}

void Tell(const Fact& fact) { Say("fact", fact); }
void TellBeginning(const std::string& check) { Say("beginning", check); }
void Tell(const CheckResult& result) { Say("result", result); }

}  // namespace zerod::selftest
