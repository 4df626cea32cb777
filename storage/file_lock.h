// A lock between processes, on one host or several, that ends with its holder.

#ifndef ZEROD_STORAGE_FILE_LOCK_H_
#define ZEROD_STORAGE_FILE_LOCK_H_

#include <filesystem>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/statusor.h"
#include "storage/descriptor.h"

namespace zerod {

// It is flock(). Where the file system has none, each holder keeps a claim instead: a file beside
// the lock's. A claim from this host counts while its process lives, and one from another host
// until it has not been touched for 30 s. A process that finds its claim removed exits.
class FileLock {
 public:
  enum class Mode { kShared, kExclusive };

  // Creates the file. It does not wait: Aborted means that somebody else has the lock, or has just
  // removed the file.
  static absl::StatusOr<std::unique_ptr<FileLock>> Take(const std::filesystem::path& path,
                                                        Mode mode);
  ~FileLock() { RemoveClaim(); }

  // So that the folder can be removed. The lock may end with it. Thread-safe.
  void RemoveClaim();

 private:
  FileLock() = default;

  absl::Status Claim(const std::filesystem::path& path, Mode mode);

  Descriptor file_;
  std::filesystem::path claim_;
  std::jthread toucher_;
  std::once_flag removed_;
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_FILE_LOCK_H_
