#include "client/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace zerod {
namespace {

constexpr std::string_view kEraseLine = "\r\033[K";

void Print(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

Console::Console() {
  const char* term = std::getenv("TERM");
  is_terminal_ =
      isatty(STDOUT_FILENO) != 0 && (term == nullptr || std::string_view(term) != "dumb");
}

int Console::width() const {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void Console::Line(std::string_view text) {
  const std::scoped_lock lock(mutex_);
  ClearStatus();
  Print(absl::StrCat(text, "\n"));
}

void Console::Note(std::string_view text) {
  const std::scoped_lock lock(mutex_);
  ClearStatus();
  absl::FPrintF(stderr, "zerod: %s\n", text);
}

void Console::Status(std::string_view text, Urgency urgency) {
  const std::scoped_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  const bool just_drawn = has_status_ && now - drawn_ < std::chrono::milliseconds(50);
  if (!is_terminal_ || (just_drawn && urgency != kAtOnce)) return;
  // A line that wrapped could not be erased.
  Print(absl::StrCat(kEraseLine, text.substr(0, width() - 1)));
  has_status_ = true;
  drawn_ = now;
}

void Console::ClearStatus() {
  const std::scoped_lock lock(mutex_);
  if (has_status_) Print(kEraseLine);
  has_status_ = false;
}

void Console::Doing(std::string_view what) {
  if (what.empty()) {
    ClearStatus();
  } else {
    Status(what, kAtOnce);
  }
}

void Console::Downloading(std::string_view file, int64_t bytes, int64_t total) {
  const std::scoped_lock lock(mutex_);
  if (is_terminal_) {
    Status(DescribeDownload(file, bytes, total));
  } else if (file != announced_) {
    Line(absl::StrCat("Downloading ", announced_ = file));
  }
}

}  // namespace zerod
