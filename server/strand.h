// Lets gRPC's threads use the coordinator one at a time, without blocking.

#ifndef ZEROD_SERVER_STRAND_H_
#define ZEROD_SERVER_STRAND_H_

#include <deque>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

namespace zerod {

// Runs work in order, one piece at a time, on whichever caller's thread finds it idle. Every other
// caller returns at once.
//
// gRPC adds threads for as long as all of its own are blocked. If each call waited for the
// coordinator's lock while a step is answered, the threads would grow with the workers.
class Strand {
 public:
  void Run(absl::AnyInvocable<void()> work) {
    {
      const absl::MutexLock lock(mutex_);
      queue_.push_back(std::move(work));
      if (std::exchange(running_, true)) return;
    }
    while (absl::AnyInvocable<void()> next = Take()) next();
  }

 private:
  absl::AnyInvocable<void()> Take() {
    const absl::MutexLock lock(mutex_);
    running_ = !queue_.empty();
    if (!running_) return nullptr;
    absl::AnyInvocable<void()> next = std::move(queue_.front());
    queue_.pop_front();
    return next;
  }

  absl::Mutex mutex_;
  std::deque<absl::AnyInvocable<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_STRAND_H_
