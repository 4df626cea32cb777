// What a person sees: lines and one changing status line on standard output, and notes on standard
// error.

#ifndef ZEROD_CLIENT_CONSOLE_H_
#define ZEROD_CLIENT_CONSOLE_H_

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "worker/prepare/observer.h"

namespace zerod {

// Thread-safe.
class Console : public Observer {
 public:
  enum Urgency { kUnlessJustDrawn, kAtOnce };

  Console();

  bool is_terminal() const { return is_terminal_; }
  int width() const;

  void Line(std::string_view text);
  // Goes to standard error, after "zerod: ".
  void Note(std::string_view text) override;
  void Doing(std::string_view what) override;
  void Downloading(std::string_view file, int64_t bytes, int64_t total) override;

  // Replaces the status line, until the next line or note. Does nothing unless is_terminal().
  void Status(std::string_view text, Urgency urgency = kUnlessJustDrawn);
  void ClearStatus();

 private:
  bool is_terminal_ = false;
  std::recursive_mutex mutex_;
  bool has_status_ = false;
  std::chrono::steady_clock::time_point drawn_;
  std::string announced_;  // The file being downloaded.
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_CONSOLE_H_
