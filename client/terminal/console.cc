#include "client/terminal/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "host/clock.h"
#include "host/environment.h"
#include "host/standard_streams.h"

namespace zerod {
namespace {

// From the end of the last of them.
std::string Erase(size_t lines) {
  return lines > 1 ? absl::StrCat("\r\033[", lines - 1, "A\033[J") : "\r\033[K";
}

winsize WindowSize() {
  winsize size{};
  const bool known = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0;
  if (!known || size.ws_col == 0) size.ws_col = 80;
  if (!known || size.ws_row == 0) size.ws_row = 24;
  return size;
}

}  // namespace

Console::Console(Pace pace) : pace_(pace) {
  is_terminal_ = isatty(STDOUT_FILENO) != 0 && Variable("TERM") != "dumb";
  colour_ = is_terminal_ && Variable("NO_COLOR").empty();
}

void Console::Print(std::string_view text, std::FILE* stream) const {
  if (pace_ == kOwn) {
    PrintWithoutWaiting(fileno(stream), text);
  } else {
    std::fwrite(text.data(), 1, text.size(), stream);
    std::fflush(stream);
  }
}

int Console::width() const { return WindowSize().ws_col; }

bool Console::reader_left() const { return std::ferror(stdout) != 0; }

void Console::Line(std::string_view text) {
  const std::scoped_lock lock(mutex_);
  ClearStatus();
  Print(Printable(text) + "\n");
}

void Console::Lines(const Page& page) {
  const std::scoped_lock lock(mutex_);
  ClearStatus();
  for (const Row& row : page) Print(Render(row, colour_) + "\n");
}

void Console::Note(std::string_view text) {
  const std::scoped_lock lock(mutex_);
  ClearStatus();
  Print(absl::StrCat("zerod: ", Printable(text), "\n"), stderr);
}

void Console::Status(std::string_view text, Urgency urgency) {
  Status(Page{Row{Phrase{std::string(text)}}}, urgency);
}

void Console::Status(const Page& page, Urgency urgency) {
  const std::scoped_lock lock(mutex_);
  const absl::Duration now = SteadyNow();
  const bool just_drawn = status_lines_ > 0 && now - drawn_ < absl::Milliseconds(50);
  if (!is_terminal_ || (just_drawn && urgency != kAtOnce)) return;
  // What wrapped, or scrolled out of the window, could not be erased.
  const winsize window = WindowSize();
  std::string text = Erase(status_lines_);
  status_lines_ = std::min<size_t>(page.size(), window.ws_row);
  for (size_t i = 0; i < status_lines_; ++i) {
    absl::StrAppend(&text, i > 0 ? "\n" : "", Render(page[i], colour_, window.ws_col - 1));
  }
  Print(text);
  drawn_ = now;
}

void Console::ClearStatus() {
  const std::scoped_lock lock(mutex_);
  if (status_lines_ > 0) Print(Erase(status_lines_));
  status_lines_ = 0;
}

void Console::Doing(std::string_view what) {
  constexpr absl::Duration kLongestSilence = absl::Seconds(10);
  const std::scoped_lock lock(mutex_);
  const absl::Duration now = SteadyNow();
  if (what.empty()) {
    ClearStatus();
    silent_since_.reset();
  } else if (is_terminal_) {
    Status(what, kAtOnce);
  } else if (!silent_since_) {
    silent_since_ = now;
  } else if (now - *silent_since_ >= kLongestSilence) {
    Line(what);
    silent_since_ = now;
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
