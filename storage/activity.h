// Signs that this process is getting on, by which a slow rank is told from a stuck one.

#ifndef ZEROD_STORAGE_ACTIVITY_H_
#define ZEROD_STORAGE_ACTIVITY_H_

#include <atomic>
#include <cstdint>

namespace zerod {

// One exists for as long as a thread waits for a file or a store.
class Activity {
 public:
  Activity() { ++waits_; }
  Activity(const Activity&) = delete;
  Activity& operator=(const Activity&) = delete;
  ~Activity() {
    Count();
    --waits_;
  }

  // A piece of other work is done.
  static void Count() { ++done_; }

  static int64_t done() { return done_; }
  static bool waits() { return waits_ > 0; }

 private:
  static inline std::atomic<int64_t> done_ = 1;
  static inline std::atomic<int> waits_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_ACTIVITY_H_
