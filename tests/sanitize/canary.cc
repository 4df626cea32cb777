// `canary FAULT` commits a fault that a sanitizer must report. With none, it uses Abseil rightly.

#include <limits>
#include <memory>
#include <string_view>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

namespace {

constexpr int kCount = 1000;

bool ShareRightly() {
  absl::Mutex mutex;
  absl::flat_hash_map<int, int> squares;
  absl::Notification told;
  int news = 0;
  const std::jthread other([&] {
    for (int i = 0; i < kCount; ++i) {
      const absl::MutexLock lock(mutex);
      squares[i] = i * i;
    }
    news = 1;
    told.Notify();
  });
  {
    const auto is_full = [&] { return squares.size() == kCount; };
    const absl::MutexLock lock(mutex);
    mutex.Await(absl::Condition(&is_full));
    squares.clear();
  }
  told.WaitForNotification();
  return news == 1;
}

// Each thread has a lock, but not the same one.
int Race() {
  int count = 0;
  absl::Mutex mutexes[2];
  const auto add = [&](int which) {
    const absl::MutexLock lock(mutexes[which]);
    ++count;
  };
  std::thread other(add, 0);
  add(1);
  other.join();
  return count;
}

// Many blocks, since a register may still hold the address of the last.
int Leak(int size) {
  int sum = 0;
  for (int i = 0; i < kCount; ++i) sum += *std::make_unique<char[]>(size).release();
  return sum;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view fault = argc > 1 ? argv[1] : "";
  if (fault == "race") return Race();
  if (fault == "overflow") return std::numeric_limits<int>::max() - 1 + argc;
  if (fault == "overrun") return std::make_unique<char[]>(argc)[fault.size()];
  if (fault == "leak") return Leak(argc);
  return ShareRightly() ? 0 : 1;
}
