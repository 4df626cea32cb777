// Runs tasks on several threads, and gives their results in the order of the tasks. One thread uses
// it. Tasks that have not begun when it is destroyed never run.

#ifndef ZEROD_DATA_ORDERED_POOL_H_
#define ZEROD_DATA_ORDERED_POOL_H_

#include <deque>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace zerod {

template <typename Result>
class OrderedPool {
 public:
  explicit OrderedPool(int threads) : most_threads_(threads) {}

  ~OrderedPool() {
    const absl::MutexLock lock(mutex_);
    closed_ = true;
  }

  template <typename Function>
  void Add(Function function) {
    std::packaged_task<Result()> task(std::move(function));
    results_.push_back(task.get_future());
    if (threads_.size() < most_threads_) threads_.emplace_back([this] { Work(); });
    const absl::MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
  }

  bool empty() const { return results_.empty(); }
  // Whether every thread has a task, and another to go on with.
  bool full() const { return results_.size() > 2 * most_threads_; }

  // Waits for the oldest task.
  Result Take() {
    std::future<Result> oldest = std::move(results_.front());
    results_.pop_front();
    return oldest.get();
  }

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !tasks_.empty(); }

  void Work() {
    while (true) {
      std::packaged_task<Result()> task;
      {
        const absl::MutexLock lock(mutex_, absl::Condition(this, &OrderedPool::HasNews));
        if (closed_) return;
        task = std::move(tasks_.front());
        tasks_.pop_front();
      }
      task();
    }
  }

  const size_t most_threads_;
  absl::Mutex mutex_;
  std::deque<std::packaged_task<Result()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<std::future<Result>> results_;
  std::vector<std::jthread> threads_;  // Last, so that they end first.
};

}  // namespace zerod

#endif  // ZEROD_DATA_ORDERED_POOL_H_
