// A worker's own log, which `zerod logs --worker` reads.

#ifndef ZEROD_WORKER_LINK_WORKER_LOG_H_
#define ZEROD_WORKER_LINK_WORKER_LOG_H_

#include <cstdint>
#include <string_view>

#include "storage/descriptor.h"

namespace zerod {

// What a worker says goes to standard error, which is its service manager's. The end of it is also
// kept in a file in memory, for whoever asks through the coordinator. Thread-safe.
class WorkerLog {
 public:
  // Whatever is further from the file's end may have become zeros.
  static constexpr int64_t kKeptBytes = 1 << 20;

  WorkerLog();

  void Line(std::string_view text) const;
  int descriptor() const { return file_.get(); }

 private:
  const Descriptor file_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_LINK_WORKER_LOG_H_
