// What a person sees: lines and a changing status on standard output, and notes on standard error.
// All of it is made Printable() here, since much of it was written on other machines.

#ifndef ZEROD_CLIENT_TERMINAL_CONSOLE_H_
#define ZEROD_CLIENT_TERMINAL_CONSOLE_H_

#include <cstdint>
#include <cstdio>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "client/terminal/page.h"
#include "job/prepare/observer.h"

namespace zerod {

// Thread-safe.
class Console : public Observer {
 public:
  enum Urgency { kUnlessJustDrawn, kAtOnce };

  // A command that supervises processes must not stop when its reader does. It ends with
  // AwaitPrinted().
  enum Pace { kReaders, kOwn };

  explicit Console(Pace pace = kReaders);

  bool is_terminal() const { return is_terminal_; }
  int width() const;
  // Whether standard output has failed, as a pipe does whose reader has ended.
  bool reader_left() const;

  void Line(std::string_view text);
  void Lines(const Page& page);
  // Goes to standard error, after "zerod: ".
  void Note(std::string_view text) override;
  void Doing(std::string_view what) override;
  void Downloading(std::string_view file, int64_t bytes, int64_t total) override;

  // Replaces the status, until the next line or note. Does nothing unless is_terminal().
  void Status(std::string_view text, Urgency urgency = kUnlessJustDrawn);
  void Status(const Page& page, Urgency urgency = kUnlessJustDrawn);
  void ClearStatus();

 private:
  void Print(std::string_view text, std::FILE* stream = stdout) const;

  const Pace pace_;
  bool is_terminal_ = false;
  bool colour_ = false;
  std::recursive_mutex mutex_;
  size_t status_lines_ = 0;
  absl::Duration drawn_;  // By SteadyNow(), like the next.
  // Since when a log has heard nothing of the work under way, if there is any.
  std::optional<absl::Duration> silent_since_;
  std::string announced_;  // The file being downloaded.
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_TERMINAL_CONSOLE_H_
