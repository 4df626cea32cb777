// Cleans up after a process that names its shared memory at random, as NCCL does.

#ifndef ZEROD_HOST_LEFTOVER_FILES_H_
#define ZEROD_HOST_LEFTOVER_FILES_H_

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "storage/descriptor.h"

namespace zerod {

inline constexpr char kNcclFiles[] = "/dev/shm/nccl-";

// Notes which files the process has mapped, of those whose path begins with `prefix`. Only that
// tells them from another program's, and a dead process no longer shows it. So it looks once a
// second, and misses a file that is younger when the process dies by itself.
class LeftoverFiles {
 public:
  LeftoverFiles(pid_t process, std::filesystem::path prefix);
  // Removes them. Destroy it once the process has ended.
  ~LeftoverFiles();

  // Call it just before killing the process.
  void Look();

 private:
  bool AnyIsUnknown() const;

  const Descriptor process_;  // Its folder in /proc, which no later process of that id has.
  const std::filesystem::path prefix_;
  absl::Mutex mutex_;
  std::map<std::string, ino_t> files_;
  absl::Notification ended_;
  std::thread watcher_;
};

}  // namespace zerod

#endif  // ZEROD_HOST_LEFTOVER_FILES_H_
