// Reads files, and writes files and folders that appear whole or not at all. Every error names its
// path.

#ifndef ZEROD_STORAGE_FILES_H_
#define ZEROD_STORAGE_FILES_H_

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "storage/file_system.h"

namespace zerod {

template <typename T, size_t N>
std::string_view AsBytes(std::span<T, N> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <typename T, size_t N>
std::span<char> AsWritableBytes(std::span<T, N> values) {
  return {reinterpret_cast<char*>(values.data()), values.size_bytes()};
}

// An open regular file. Several threads may read at once.
class File {
 public:
  static absl::StatusOr<File> Open(const std::filesystem::path& path,
                                   FileSystem& system = FileSystem::Real());
  // Opens a new file for reading and writing. Fails if it exists.
  static absl::StatusOr<File> Create(const std::filesystem::path& path,
                                     FileSystem& system = FileSystem::Real());

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  // Fills all of `out`, or fails.
  absl::Status ReadAt(int64_t offset, std::span<char> out) const;
  // Returns the first `count` bytes, or all of a shorter file.
  absl::StatusOr<std::string> ReadStart(int64_t count) const;
  // Gives `use` the bytes from `begin` to `end`, 256 KiB at a time, until it fails.
  absl::Status ReadPieces(int64_t begin, int64_t end,
                          absl::FunctionRef<absl::Status(std::string_view)> use) const;
  absl::Status WriteAt(int64_t offset, std::string_view bytes);
  absl::Status Append(std::string_view bytes) { return WriteAt(size(), bytes); }
  absl::Status Sync() const;

  const std::filesystem::path& path() const { return handle_.path; }
  int descriptor() const { return handle_.descriptor; }
  int64_t size() const { return handle_.size; }

 private:
  File(FileSystem& system, FileSystem::Handle handle)
      : system_(&system), handle_(std::move(handle)) {}

  FileSystem* system_ = nullptr;  // Null once moved from.
  FileSystem::Handle handle_;
};

// A hidden path beside `target`, at which the caller builds a file or a folder and syncs its files.
// Whatever is there is removed unless it is published.
class StagedPath {
 public:
  // Creates the folders above `target`.
  static absl::StatusOr<StagedPath> For(const std::filesystem::path& target);
  // One in TMPDIR, which is not to be published.
  static absl::StatusOr<StagedPath> Temporary();

  StagedPath(StagedPath&& other) noexcept
      : target_(std::move(other.target_)), path_(std::exchange(other.path_, {})) {}
  ~StagedPath();

  // Moves it to the target, durably, and deletes what was there.
  absl::Status Publish();
  // Removes what killed writers staged for the same target. A writer that is still at work fails.
  void RemoveAbandoned() const;

  const std::filesystem::path& path() const { return path_; }

 private:
  explicit StagedPath(std::filesystem::path target);

  std::filesystem::path target_;
  std::filesystem::path path_;
};

// A file of more than `max_bytes` is InvalidArgument.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path,
                                     int64_t max_bytes = int64_t{256} << 20,
                                     FileSystem& system = FileSystem::Real());
absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view content);
// Creates and syncs a file, but not its folder.
absl::Status WriteNewFile(const std::filesystem::path& path, std::string_view content,
                          FileSystem& system = FileSystem::Real());
// Like that, with the bytes of `from`. It creates the folders above `to`.
absl::Status CopyToNewFile(
    const std::filesystem::path& from, const std::filesystem::path& to,
    absl::FunctionRef<void(int64_t bytes)> progress = [](int64_t) {});
// Likewise for each file below `from`. The one called `last` comes after the others.
absl::Status CopyFolder(const std::filesystem::path& from, const std::filesystem::path& to,
                        std::string_view last = "");
// The folders that it creates are durable.
absl::Status CreateDirectories(const std::filesystem::path& dir,
                               FileSystem& system = FileSystem::Real());
// Puts the folder `from` in the place of the folder `to`, and that one at `from`. Where the file
// system cannot do it at once, `to` is missing for a moment and its folder is at `aside`.
absl::Status SwapDirectories(const std::filesystem::path& from, const std::filesystem::path& to,
                             const std::filesystem::path& aside,
                             FileSystem& system = FileSystem::Real());
// Removes whatever is there, if anything. It follows no link.
absl::Status RemoveAll(const std::filesystem::path& path, FileSystem& system = FileSystem::Real());

// These follow links, and are false for a path that cannot be examined.
bool IsFile(const std::filesystem::path& path, FileSystem& system = FileSystem::Real());
bool IsDirectory(const std::filesystem::path& path, FileSystem& system = FileSystem::Real());

// InvalidArgument if `start`, the first bytes of `path`, is the stand-in that Git leaves for a
// large file that it has not fetched.
absl::Status RefuseGitLfsPointer(const std::filesystem::path& path, std::string_view start);

}  // namespace zerod

#endif  // ZEROD_STORAGE_FILES_H_
