#include "worker/link/worker_log.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>

#include "host/log_line.h"
#include "host/standard_streams.h"

namespace zerod {

WorkerLog::WorkerLog() : file_(memfd_create("worker-log", MFD_CLOEXEC)) {
  fcntl(file_.get(), F_SETFL, O_APPEND);
}

void WorkerLog::Line(std::string_view text) const {
  const std::string line = LogLine(text);
  PrintWithoutWaiting(STDERR_FILENO, line);
  if (write(file_.get(), line.data(), line.size()) < 0) return;
  // A hole frees the memory and moves no offset, so a reader that follows the log keeps its
  // position.
  const int64_t old = lseek(file_.get(), 0, SEEK_END) - 2 * kKeptBytes;
  if (old > 0) fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, old);
}

}  // namespace zerod
