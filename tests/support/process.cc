#include "tests/support/process.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "host/subprocess.h"

namespace zerod {
namespace {

// Empty if it cannot be read: a process may end at any moment.
std::string Slurp(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

}  // namespace

Process::Process(std::vector<std::string> argv, Environment environment) : program_(argv.at(0)) {
  absl::StatusOr<std::unique_ptr<Subprocess>> child =
      Subprocess::Start({.argv = std::move(argv),
                         .environment = std::move(environment),
                         .log = dir_ / "stderr",
                         .pipe_stdout = true,
                         .own_process_group = true});
  if (!child.ok()) throw std::runtime_error(child.status().ToString());
  child_ = *std::move(child);
}

Process::~Process() {
  if (!child_->Wait(absl::ZeroDuration())) SignalGroup(SIGKILL);
}

pid_t Process::pid() const { return child_->pid(); }
void Process::Signal(int signal) { child_->Signal(signal); }
void Process::SignalGroup(int signal) { kill(-pid(), signal); }

bool Process::ReadLine(absl::Time deadline, std::string& line) {
  const absl::StatusOr<std::string> read = child_->ReadLine(deadline - absl::Now());
  if (!read.ok()) return false;
  line = *read;
  absl::StrAppend(&out_, line, "\n");
  return true;
}

std::string Process::WaitForLine(std::string_view text, absl::Duration deadline) {
  const absl::Time end = absl::Now() + deadline;
  for (std::string line; ReadLine(end, line);) {
    if (absl::StrContains(line, text)) return line;
  }
  throw std::runtime_error(
      absl::StrCat(program_, " did not print '", text, "', only:\n", out_, Slurp(child_->log())));
}

std::string Process::err() const { return Slurp(child_->log()); }

ProcessResult Process::Wait(absl::Duration deadline) {
  const absl::Time end = absl::Now() + deadline;
  for (std::string line; ReadLine(end, line);) continue;
  const std::optional<ExitStatus> exit = child_->Wait(end - absl::Now());
  if (!exit) {
    throw std::runtime_error(absl::StrCat(program_, " still runs after ",
                                          absl::FormatDuration(deadline), ". Its output:\n", out_,
                                          Slurp(child_->log())));
  }
  return {.exit_code = exit->signal == 0 ? exit->code : 128 + exit->signal,
          .signal = exit->signal,
          .out = out_,
          .err = Slurp(child_->log())};
}

std::map<pid_t, std::string> Process::Group() const {
  std::map<pid_t, std::string> members;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    pid_t member = 0;
    if (!absl::SimpleAtoi(entry.path().filename().native(), &member) || getpgid(member) != pid()) {
      continue;
    }
    std::string command = Slurp(entry.path() / "cmdline");
    std::ranges::replace(command, '\0', ' ');
    if (!command.empty()) members[member] = command;  // A zombie's is empty.
  }
  return members;
}

ProcessResult RunProcess(std::vector<std::string> argv, Environment environment,
                         absl::Duration deadline) {
  return Process(std::move(argv), std::move(environment)).Wait(deadline);
}

}  // namespace zerod
