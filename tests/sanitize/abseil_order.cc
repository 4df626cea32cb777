// Abseil's library comes without the thread sanitizer, which therefore cannot see that a Mutex
// orders what it guards. These definitions take the place of the library's, for gRPC too. Each
// calls the real one, and tells the sanitizer.

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <typeinfo>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

namespace {

// The library's own member function of `Class`. `member` is the end of its mangled name.
template <typename Class, typename Result, typename... Parameters>
auto Real(const char* member, const char* qualifier = "") {
  const std::string type = typeid(Class).name();  // N4absl...5MutexE
  const std::string name = "_ZN" + (qualifier + type.substr(1, type.size() - 2)) + member;
  void* function = dlsym(RTLD_NEXT, name.c_str());
  if (function == nullptr) {
    std::fprintf(stderr, "%s: this Abseil has no %s\n", __FILE__, name.c_str());
    std::abort();
  }
  return reinterpret_cast<Result (*)(const Class*, Parameters...)>(function);
}

// Any thread that has the lock may evaluate a waiter's condition, inside the library.
struct OrderedCondition {
  bool operator()() const {
    __tsan_acquire(mutex);
    const bool holds = condition->Eval();
    __tsan_release(mutex);
    return holds;
  }

  absl::Mutex* mutex;
  const absl::Condition* condition;
};

using Timeout = absl::synchronization_internal::KernelTimeout;

}  // namespace

namespace absl {

void Mutex::lock() {
  static const auto real = Real<Mutex, void>("4lockEv");
  real(this);
  __tsan_acquire(this);
}

bool Mutex::try_lock() {
  static const auto real = Real<Mutex, bool>("8try_lockEv");
  const bool locked = real(this);
  if (locked) __tsan_acquire(this);
  return locked;
}

void Mutex::unlock() {
  static const auto real = Real<Mutex, void>("6unlockEv");
  __tsan_release(this);
  real(this);
}

void Mutex::lock_shared() {
  static const auto real = Real<Mutex, void>("11lock_sharedEv");
  real(this);
  __tsan_acquire(this);
}

void Mutex::unlock_shared() {
  static const auto real = Real<Mutex, void>("13unlock_sharedEv");
  __tsan_release(this);
  real(this);
}

bool Mutex::AwaitCommon(const Condition& cond, Timeout t) {
  static const auto real = Real<Mutex, bool, const Condition&, Timeout>(
      "11AwaitCommonERKNS0_9ConditionENS0_24synchronization_internal13KernelTimeoutE");
  const OrderedCondition ordered{this, &cond};
  __tsan_release(this);
  const bool holds = real(this, Condition(&ordered), t);
  __tsan_acquire(this);
  return holds;
}

bool Mutex::LockWhenCommon(const Condition& cond, Timeout t, bool write) {
  static const auto real = Real<Mutex, bool, const Condition&, Timeout, bool>(
      "14LockWhenCommonERKNS0_9ConditionENS0_24synchronization_internal13KernelTimeoutEb");
  const OrderedCondition ordered{this, &cond};
  const bool holds = real(this, Condition(&ordered), t, write);
  __tsan_acquire(this);
  return holds;
}

bool CondVar::WaitCommon(Mutex* mutex, Timeout t) {
  static const auto real = Real<CondVar, bool, Mutex*, Timeout>(
      "10WaitCommonEPNS0_5MutexENS0_24synchronization_internal13KernelTimeoutE");
  __tsan_release(mutex);
  const bool timed_out = real(this, mutex, t);
  __tsan_acquire(mutex);
  return timed_out;
}

// HasBeenNotified() is inline, and its load acquires the flag.
void Notification::Notify() {
  static const auto real = Real<Notification, void>("6NotifyEv");
  __tsan_release(&notified_yet_);
  real(this);
}

void Notification::WaitForNotification() const {
  static const auto real = Real<Notification, void>("19WaitForNotificationEv", "K");
  real(this);
  static_cast<void>(HasBeenNotified());
}

bool Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  static const auto real =
      Real<Notification, bool, Duration>("30WaitForNotificationWithTimeoutENS0_8DurationE", "K");
  return real(this, timeout) && HasBeenNotified();
}

bool Notification::WaitForNotificationWithDeadline(Time deadline) const {
  static const auto real =
      Real<Notification, bool, Time>("31WaitForNotificationWithDeadlineENS0_4TimeE", "K");
  return real(this, deadline) && HasBeenNotified();
}

}  // namespace absl
