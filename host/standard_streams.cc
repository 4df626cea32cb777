#include "host/standard_streams.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <deque>
#include <string>
#include <thread>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace zerod {
namespace {

// Gives up if the stream is closed or has failed.
void WriteWhole(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(descriptor, text.data(), text.size()));
    if (written > 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {  // Another program has made it non-blocking.
      pollfd stream{.fd = descriptor, .events = POLLOUT};
      poll(&stream, 1, -1);
    } else {
      return;
    }
  }
}

// What one reader has yet to take. A thread writes it for as long as there is any.
class Backlog {
 public:
  explicit Backlog(int descriptor) : descriptor_(descriptor) {}

  void Add(std::string_view text) {
    const absl::MutexLock lock(mutex_);
    for (; !texts_.empty() && bytes_ + text.size() > kMostUnreadBytes; texts_.pop_front()) {
      bytes_ -= texts_.front().size();
      dropped_bytes_ += texts_.front().size();
    }
    bytes_ += texts_.emplace_back(text).size();
    if (std::exchange(written_, false)) std::thread(&Backlog::Write, this).detach();
  }

  void Await(absl::Time deadline) {
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithDeadline(absl::Condition(&written_), deadline);
  }

 private:
  void Write() {
    while (true) {
      std::string text;
      {
        const absl::MutexLock lock(mutex_);
        written_ = texts_.empty();
        if (written_) return;
        if (const size_t dropped = std::exchange(dropped_bytes_, 0); dropped > 0) {
          text = absl::StrCat("[", dropped, " bytes were dropped here: nothing was reading]\n");
        }
        text += texts_.front();
        bytes_ -= texts_.front().size();
        texts_.pop_front();
      }
      WriteWhole(descriptor_, text);
    }
  }

  const int descriptor_;
  absl::Mutex mutex_;
  std::deque<std::string> texts_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t dropped_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool written_ ABSL_GUARDED_BY(mutex_) = true;
};

Backlog& BacklogOf(int descriptor) {
  static absl::NoDestructor<Backlog> output(STDOUT_FILENO);
  static absl::NoDestructor<Backlog> errors(STDERR_FILENO);
  return descriptor == STDOUT_FILENO ? *output : *errors;
}

}  // namespace

void ReserveStandardDescriptors() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // A new descriptor has the lowest free number.
    if (fcntl(descriptor, F_GETFD) < 0) {
      open("/dev/null", descriptor == STDIN_FILENO ? O_WRONLY : O_RDONLY);
    }
  }
}

void PrintWithoutWaiting(int descriptor, std::string_view text) {
  struct stat stream{};
  if (fstat(descriptor, &stream) != 0) return;
  if (S_ISREG(stream.st_mode)) {  // A file has no reader to wait for.
    WriteWhole(descriptor, text);
    return;
  }
  // Where the two streams are one, as on a terminal, so is their order.
  struct stat output{};
  const bool is_output = fstat(STDOUT_FILENO, &output) == 0 && output.st_dev == stream.st_dev &&
                         output.st_ino == stream.st_ino;
  BacklogOf(is_output ? STDOUT_FILENO : descriptor).Add(text);
}

void AwaitPrinted(absl::Duration patience) {
  const absl::Time deadline = absl::Now() + patience;
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) BacklogOf(descriptor).Await(deadline);
}

}  // namespace zerod
