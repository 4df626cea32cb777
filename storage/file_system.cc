#include "storage/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "storage/activity.h"
#include "storage/descriptor.h"
#include "storage/objects/object_store.h"

namespace zerod {
namespace {

absl::Status Failure(std::string_view action, const FileSystem::Path& path, int error = errno) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", path.string()));
}

absl::Status Checked(int result, std::string_view action, const FileSystem::Path& path) {
  return result == 0 ? absl::OkStatus() : Failure(action, path);
}

class PosixFileSystem final : public FileSystem {
 public:
  absl::StatusOr<Handle> Open(const Path& path) override {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file.valid()) return Failure("open", path);
    struct stat info{};
    if (fstat(file.get(), &info) != 0) return Failure("examine", path);
    if (S_ISREG(info.st_mode)) return Handle{path, file.Release(), info.st_size};
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " is not a regular file"));
  }

  absl::StatusOr<Handle> Create(const Path& path) override {
    const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) return Failure("create", path);
    return Handle{path, descriptor};
  }

  void Close(const Handle& file) override { close(file.descriptor); }

  absl::Status Read(const Handle& file, int64_t offset, std::span<char> out) override {
    while (!out.empty()) {
      const ssize_t count = pread(file.descriptor, out.data(), out.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return Failure("read", file.path);
      if (count == 0) {
        return absl::DataLossError(
            absl::StrCat(file.path.string(), " ends early, at byte ", offset));
      }
      out = out.subspan(count);
      offset += count;
    }
    return absl::OkStatus();
  }

  absl::Status Write(const Handle& file, int64_t offset, std::string_view bytes) override {
    while (!bytes.empty()) {
      const ssize_t count = pwrite(file.descriptor, bytes.data(), bytes.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return Failure("write", file.path);
      bytes.remove_prefix(count);
      offset += count;
    }
    return absl::OkStatus();
  }

  absl::Status Sync(const Handle& file) override {
    return Checked(fsync(file.descriptor), "sync", file.path);
  }

  absl::StatusOr<Info> Examine(const Path& path) override {
    struct stat info{};
    if (lstat(path.c_str(), &info) != 0) return Failure("examine", path);
    const bool is_link = S_ISLNK(info.st_mode);
    if (is_link && stat(path.c_str(), &info) != 0) return Info{.is_link = true};
    return Info{S_ISREG(info.st_mode), S_ISDIR(info.st_mode), is_link, info.st_size};
  }

  absl::StatusOr<std::vector<std::string>> List(const Path& dir) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(dir, error), end; entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error) return Failure("list", dir, error.value());
    return names;
  }

  absl::Status CreateDirectory(const Path& dir) override {
    return Checked(mkdir(dir.c_str(), 0777), "create the folder", dir);
  }

  absl::Status SyncDirectory(const Path& dir) override {
    const Descriptor folder(open(dir.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!folder.valid()) return Failure("open", dir);
    // EINVAL comes from file systems that have no way to sync a folder.
    return fsync(folder.get()) == 0 || errno == EINVAL ? absl::OkStatus() : Failure("sync", dir);
  }

  absl::Status Rename(const Path& from, const Path& to) override {
    return Checked(rename(from.c_str(), to.c_str()), "write", to);
  }

  absl::Status Exchange(const Path& a, const Path& b) override {
    if (renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE) == 0) {
      return absl::OkStatus();
    }
    // A file system without it answers EINVAL, and a container's system-call filter EPERM.
    return Failure("replace", b, errno == EINVAL || errno == EPERM ? ENOSYS : errno);
  }

  absl::Status Remove(const Path& path) override {
    return Checked(std::remove(path.c_str()), "remove", path);
  }
};

class Router final : public FileSystem {
 public:
  absl::StatusOr<Handle> Open(const Path& path) override {
    return On(path, &FileSystem::Open, path);
  }
  absl::StatusOr<Handle> Create(const Path& path) override {
    return On(path, &FileSystem::Create, path);
  }
  void Close(const Handle& file) override { Of(file.path).value()->Close(file); }
  absl::Status Read(const Handle& file, int64_t offset, std::span<char> out) override {
    return On(file.path, &FileSystem::Read, file, offset, out);
  }
  absl::Status Write(const Handle& file, int64_t offset, std::string_view bytes) override {
    return On(file.path, &FileSystem::Write, file, offset, bytes);
  }
  absl::Status Sync(const Handle& file) override { return On(file.path, &FileSystem::Sync, file); }
  absl::StatusOr<Info> Examine(const Path& path) override {
    return On(path, &FileSystem::Examine, path);
  }
  absl::StatusOr<std::vector<std::string>> List(const Path& dir) override {
    return On(dir, &FileSystem::List, dir);
  }
  absl::Status CreateDirectory(const Path& dir) override {
    return On(dir, &FileSystem::CreateDirectory, dir);
  }
  absl::Status SyncDirectory(const Path& dir) override {
    return On(dir, &FileSystem::SyncDirectory, dir);
  }
  absl::Status Rename(const Path& from, const Path& to) override {
    return On(to, &FileSystem::Rename, from, to);
  }
  absl::Status Exchange(const Path& a, const Path& b) override {
    return On(b, &FileSystem::Exchange, a, b);
  }
  absl::Status Remove(const Path& path) override { return On(path, &FileSystem::Remove, path); }

 private:
  absl::StatusOr<FileSystem*> Of(const Path& path) {
    if (!IsUrl(path.native())) return &posix_;
    return ObjectStore::Get();
  }

  template <typename Result, typename... Parameters>
  Result On(const Path& path, Result (FileSystem::*call)(Parameters...), const auto&... arguments) {
    const Activity waiting;
    ZEROD_ASSIGN_OR_RETURN(FileSystem* const system, Of(path));
    return (system->*call)(arguments...);
  }

  PosixFileSystem posix_;
};

}  // namespace

FileSystem& FileSystem::Real() {
  static auto* const system = new Router();  // Threads may outlive main().
  return *system;
}

}  // namespace zerod
