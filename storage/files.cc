#include "storage/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

absl::Status Failure(std::string_view action, const fs::path& path, int error = errno) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", path.string()));
}

std::string StagingPrefix(const fs::path& target) {
  return absl::StrCat(".", target.filename().string(), ".partial-");
}

// Afterwards `from` holds the old folder, or nothing.
absl::Status ReplaceDirectory(const fs::path& from, const fs::path& to) {
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE) == 0) {
    return absl::OkStatus();
  }
  // NFS cannot exchange, so there the folder is missing for a moment.
  const fs::path old = from.string() + "-old";
  if (rename(to.c_str(), old.c_str()) != 0) return Failure("replace", to);
  if (rename(from.c_str(), to.c_str()) != 0) {
    const int error = errno;
    rename(old.c_str(), to.c_str());
    return Failure("replace", to, error);
  }
  rename(old.c_str(), from.c_str());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<File> File::Open(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return Failure("open", path);
  File file(path, descriptor);
  struct stat info{};
  if (fstat(descriptor, &info) != 0) return Failure("examine", path);
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " is not a regular file"));
  }
  file.size_ = info.st_size;
  return file;
}

absl::StatusOr<File> File::Create(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) return Failure("create", path);
  return File(path, descriptor);
}

File::File(File&& other) noexcept { *this = std::move(other); }

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  std::swap(size_, other.size_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status File::ReadAt(int64_t offset, std::span<char> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Failure("read", path_);
    if (count == 0) {
      return absl::DataLossError(absl::StrCat(path_.string(), " ends early, at byte ", offset));
    }
    out = out.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ReadStart(int64_t count) const {
  std::string bytes(std::min(count, size_), '\0');
  ZEROD_RETURN_IF_ERROR(ReadAt(0, bytes));
  return bytes;
}

absl::Status File::WriteAt(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Failure("write", path_);
    bytes.remove_prefix(count);
    offset += count;
    size_ = std::max(size_, offset);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  return fsync(descriptor_) == 0 ? absl::OkStatus() : Failure("sync", path_);
}

absl::StatusOr<StagedPath> StagedPath::For(const fs::path& target) {
  std::error_code error;
  fs::path whole = fs::absolute(target, error);
  if (error) return Failure("find", target, error.value());
  if (!whole.has_filename()) whole = whole.parent_path();
  ZEROD_RETURN_IF_ERROR(CreateDirectories(whole.parent_path()));
  return StagedPath(std::move(whole));
}

StagedPath::StagedPath(fs::path target) : target_(std::move(target)) {
  const auto tag = absl::Uniform<uint64_t>(absl::BitGen());
  path_ = target_.parent_path() / absl::StrCat(StagingPrefix(target_), absl::Hex(tag));
}

StagedPath::~StagedPath() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

absl::Status StagedPath::Publish() {
  const bool is_folder = IsDirectory(path_);
  if (is_folder) ZEROD_RETURN_IF_ERROR(SyncDirectory(path_));
  if (is_folder && IsDirectory(target_)) {
    ZEROD_RETURN_IF_ERROR(ReplaceDirectory(path_, target_));
  } else if (rename(path_.c_str(), target_.c_str()) != 0) {
    return Failure("write", target_);
  }
  ZEROD_RETURN_IF_ERROR(SyncDirectory(target_.parent_path()));
  std::error_code ignored;
  fs::remove_all(path_, ignored);
  return absl::OkStatus();
}

void StagedPath::RemoveAbandoned() const {
  const std::string prefix = StagingPrefix(target_);
  std::error_code ignored;
  for (fs::directory_iterator entry(target_.parent_path(), ignored), end; entry != end;
       entry.increment(ignored)) {
    if (entry->path() != path_ && entry->path().filename().string().starts_with(prefix)) {
      fs::remove_all(entry->path(), ignored);
    }
  }
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, int64_t max_bytes) {
  ZEROD_ASSIGN_OR_RETURN(const File file, File::Open(path));
  if (file.size() > max_bytes) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " has ", file.size(),
                                                   " bytes, above the limit of ", max_bytes));
  }
  return file.ReadStart(file.size());
}

absl::Status WriteFileAtomically(const fs::path& path, std::string_view content) {
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(path));
  ZEROD_ASSIGN_OR_RETURN(File file, File::Create(staged.path()));
  ZEROD_RETURN_IF_ERROR(file.Append(content));
  ZEROD_RETURN_IF_ERROR(file.Sync());
  return staged.Publish();
}

absl::Status CreateDirectories(const fs::path& dir) {
  std::error_code error;
  fs::create_directories(dir, error);
  return error ? Failure("create the folder", dir, error.value()) : absl::OkStatus();
}

absl::Status SyncDirectory(const fs::path& dir) {
  const int descriptor = open(dir.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return Failure("open", dir);
  // EINVAL comes from file systems that have no way to sync a folder.
  const int error = fsync(descriptor) == 0 || errno == EINVAL ? 0 : errno;
  close(descriptor);
  return error == 0 ? absl::OkStatus() : Failure("sync", dir, error);
}

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool IsDirectory(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

absl::Status RefuseGitLfsPointer(const fs::path& path, std::string_view start) {
  if (!start.starts_with("version https://git-lfs.github.com/spec/")) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      path.string(), " is a Git LFS pointer, not the file itself. Run `git lfs pull` there"));
}

}  // namespace zerod
