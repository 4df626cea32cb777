// Ctrl-C, SIGTERM and SIGHUP, handled on an ordinary thread.

#ifndef ZEROD_HOST_STOP_SIGNALS_H_
#define ZEROD_HOST_STOP_SIGNALS_H_

#include <atomic>
#include <functional>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace zerod {

// With no Handler in place, a signal ends the process as it would by default.
class StopSignals {
 public:
  // While it exists, a signal calls `on_signal` and the process goes on. One at a time.
  class Handler {
   public:
    Handler(StopSignals& signals, std::function<void()> on_signal);
    ~Handler();
    Handler(const Handler&) = delete;
    Handler& operator=(const Handler&) = delete;

   private:
    StopSignals& signals_;
  };

  // Call it once, before any thread is started. The result lasts as long as the process. A SIGHUP
  // that is ignored, as under nohup, stays so.
  static StopSignals& Install(const std::vector<int>& signals);

  // The latest signal, or 0.
  int received() const { return received_; }

  // Whether to give up stopping in good order: after SIGQUIT, or a Ctrl-C that was not the first
  // signal. SIGTERM often comes twice, once to the process and once to its group.
  bool urgent() const { return urgent_; }

  // Ends the process by the received signal, so that a calling shell stops too.
  [[noreturn]] void Die() const;

 private:
  StopSignals() = default;

  std::atomic<int> received_ = 0;
  std::atomic<bool> urgent_ = false;
  absl::Mutex mutex_;
  std::function<void()> on_signal_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod

#endif  // ZEROD_HOST_STOP_SIGNALS_H_
