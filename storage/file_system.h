// The one seam to the file system. storage/files.h builds on it, and is what most code wants.

#ifndef ZEROD_STORAGE_FILE_SYSTEM_H_
#define ZEROD_STORAGE_FILE_SYSTEM_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace zerod {

// Each call is one operation of the operating system, and each error names its path. A file's bytes
// survive a power cut only after Sync(), and a change to a folder's entries only after
// SyncDirectory() of that folder. Thread-safe.
class FileSystem {
 public:
  using Path = std::filesystem::path;

  struct Handle {
    Path path;
    int descriptor = -1;
    int64_t size = 0;
  };

  // A link is described by what it points to, if anything.
  struct Info {
    bool is_file = false;
    bool is_directory = false;
    bool is_link = false;
    int64_t size = 0;
  };

  // This machine's, or for a URL the ObjectStore.
  static FileSystem& Real();

  virtual ~FileSystem() = default;

  // Opens a regular file for reading.
  virtual absl::StatusOr<Handle> Open(const Path& path) = 0;
  // Opens a new file for reading and writing. AlreadyExists if there is one.
  virtual absl::StatusOr<Handle> Create(const Path& path) = 0;
  virtual void Close(const Handle& file) = 0;
  // Fills all of `out`. DataLoss if the file ends first.
  virtual absl::Status Read(const Handle& file, int64_t offset, std::span<char> out) = 0;
  virtual absl::Status Write(const Handle& file, int64_t offset, std::string_view bytes) = 0;
  virtual absl::Status Sync(const Handle& file) = 0;

  // NotFound if nothing is there.
  virtual absl::StatusOr<Info> Examine(const Path& path) = 0;
  // The names in a folder, in no order.
  virtual absl::StatusOr<std::vector<std::string>> List(const Path& dir) = 0;
  virtual absl::Status CreateDirectory(const Path& dir) = 0;
  virtual absl::Status SyncDirectory(const Path& dir) = 0;
  // Replaces a file or an empty folder at `to`.
  virtual absl::Status Rename(const Path& from, const Path& to) = 0;
  // Swaps two names at once. Unimplemented where the file system cannot, as on NFS.
  virtual absl::Status Exchange(const Path& a, const Path& b) = 0;
  // Removes a file, a link or an empty folder.
  virtual absl::Status Remove(const Path& path) = 0;
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_FILE_SYSTEM_H_
