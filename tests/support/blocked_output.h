#ifndef ZEROD_TESTS_SUPPORT_BLOCKED_OUTPUT_H_
#define ZEROD_TESTS_SUPPORT_BLOCKED_OUTPUT_H_

#include <fcntl.h>
#include <unistd.h>

#include <stdexcept>
#include <string>

#include "absl/strings/str_cat.h"
#include "storage/descriptor.h"

namespace zerod {

// Keeps the pipe that is a child's standard output full, as a pager does. What was in it is lost.
class BlockedOutput {
 public:
  explicit BlockedOutput(pid_t child)
      : pipe_(
            open(absl::StrCat("/proc/", child, "/fd/1").c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC)) {
    if (!pipe_.valid()) throw std::runtime_error("cannot open a child's standard output");
    for (const size_t size : {4096, 1}) {
      const std::string filling(size, '\n');
      while (write(pipe_.get(), filling.data(), size) > 0) continue;
    }
  }
  BlockedOutput(const BlockedOutput&) = delete;
  BlockedOutput& operator=(const BlockedOutput&) = delete;
  ~BlockedOutput() {
    std::string all(fcntl(pipe_.get(), F_GETPIPE_SZ), '\0');
    [[maybe_unused]] const ssize_t size = read(pipe_.get(), all.data(), all.size());
  }

 private:
  const Descriptor pipe_;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_SUPPORT_BLOCKED_OUTPUT_H_
