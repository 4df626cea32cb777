#include "storage/files.h"

#include <algorithm>
#include <system_error>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "core/url.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

std::string StagingPrefix(const fs::path& target) {
  return absl::StrCat(".", target.filename().string(), ".partial-");
}

}  // namespace

absl::StatusOr<File> File::Open(const fs::path& path, FileSystem& system) {
  ZEROD_ASSIGN_OR_RETURN(FileSystem::Handle handle, system.Open(path));
  return File(system, std::move(handle));
}

absl::StatusOr<File> File::Create(const fs::path& path, FileSystem& system) {
  ZEROD_ASSIGN_OR_RETURN(FileSystem::Handle handle, system.Create(path));
  return File(system, std::move(handle));
}

File::File(File&& other) noexcept { *this = std::move(other); }

File& File::operator=(File&& other) noexcept {
  std::swap(system_, other.system_);
  std::swap(handle_, other.handle_);
  return *this;
}

File::~File() {
  if (system_ != nullptr) system_->Close(handle_);
}

absl::Status File::ReadAt(int64_t offset, std::span<char> out) const {
  return system_->Read(handle_, offset, out);
}

absl::StatusOr<std::string> File::ReadStart(int64_t count) const {
  std::string bytes(std::min(count, size()), '\0');
  ZEROD_RETURN_IF_ERROR(ReadAt(0, bytes));
  return bytes;
}

absl::Status File::ReadPieces(int64_t begin, int64_t end,
                              absl::FunctionRef<absl::Status(std::string_view)> use) const {
  constexpr int64_t kPieceBytes = int64_t{256} << 10;
  for (std::string piece; begin < end; begin += kPieceBytes) {
    piece.resize(std::min(kPieceBytes, end - begin));
    ZEROD_RETURN_IF_ERROR(ReadAt(begin, piece));
    ZEROD_RETURN_IF_ERROR(use(piece));
  }
  return absl::OkStatus();
}

absl::Status File::WriteAt(int64_t offset, std::string_view bytes) {
  if (bytes.empty()) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(system_->Write(handle_, offset, bytes));
  handle_.size = std::max<int64_t>(size(), offset + std::ssize(bytes));
  return absl::OkStatus();
}

absl::Status File::Sync() const { return system_->Sync(handle_); }

absl::StatusOr<StagedPath> StagedPath::For(const fs::path& target) {
  if (IsUrl(target.native()))
    return absl::InvalidArgumentError(target.native() + " cannot be in an object store");
  std::error_code error;
  fs::path whole = fs::absolute(target, error);
  if (error)
    return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot find ", target.string()));
  if (!whole.has_filename()) whole = whole.parent_path();
  ZEROD_RETURN_IF_ERROR(CreateDirectories(whole.parent_path()));
  return StagedPath(std::move(whole));
}

absl::StatusOr<StagedPath> StagedPath::Temporary() {
  std::error_code error;
  const fs::path dir = fs::temp_directory_path(error);
  return error ? absl::ErrnoToStatus(error.value(), "cannot use TMPDIR") : For(dir / "zerod");
}

StagedPath::StagedPath(fs::path target) : target_(std::move(target)) {
  const auto tag = absl::Uniform<uint64_t>(absl::BitGen());
  path_ = target_.parent_path() / absl::StrCat(StagingPrefix(target_), absl::Hex(tag));
}

StagedPath::~StagedPath() {
  if (!path_.empty()) RemoveAll(path_).IgnoreError();
}

absl::Status StagedPath::Publish() {
  FileSystem& system = FileSystem::Real();
  const bool is_folder = IsDirectory(path_);
  if (is_folder) ZEROD_RETURN_IF_ERROR(system.SyncDirectory(path_));
  ZEROD_RETURN_IF_ERROR(is_folder && IsDirectory(target_)
                            ? SwapDirectories(path_, target_, path_.string() + "-old")
                            : system.Rename(path_, target_));
  ZEROD_RETURN_IF_ERROR(system.SyncDirectory(target_.parent_path()));
  RemoveAll(path_).IgnoreError();
  return absl::OkStatus();
}

void StagedPath::RemoveAbandoned() const {
  const fs::path dir = target_.parent_path();
  for (const std::string& name :
       FileSystem::Real().List(dir).value_or(std::vector<std::string>())) {
    if (name != path_.filename() && name.starts_with(StagingPrefix(target_))) {
      // Moved away first, or a frozen writer that wakes could publish a half-deleted folder.
      const StagedPath doomed(target_);
      FileSystem::Real().Rename(dir / name, doomed.path()).IgnoreError();
    }
  }
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, int64_t max_bytes, FileSystem& system) {
  ZEROD_ASSIGN_OR_RETURN(const File file, File::Open(path, system));
  if (file.size() > max_bytes) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " has ", file.size(),
                                                   " bytes, above the limit of ", max_bytes));
  }
  return file.ReadStart(file.size());
}

absl::Status WriteFileAtomically(const fs::path& path, std::string_view content) {
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(path));
  ZEROD_RETURN_IF_ERROR(WriteNewFile(staged.path(), content));
  absl::Status status = staged.Publish();
  if (status.ok()) staged.RemoveAbandoned();
  // Another writer has just removed this one's file in that way, and so counts as the later.
  return absl::IsNotFound(status) && IsFile(path) ? absl::OkStatus() : status;
}

absl::Status WriteNewFile(const fs::path& path, std::string_view content, FileSystem& system) {
  ZEROD_ASSIGN_OR_RETURN(File file, File::Create(path, system));
  ZEROD_RETURN_IF_ERROR(file.Append(content));
  return file.Sync();
}

absl::Status CopyToNewFile(const fs::path& from, const fs::path& to,
                           absl::FunctionRef<void(int64_t)> progress) {
  constexpr int64_t kPieceBytes = int64_t{64} << 20;  // An object store reads that in parallel.
  ZEROD_ASSIGN_OR_RETURN(const File source, File::Open(from));
  ZEROD_RETURN_IF_ERROR(CreateDirectories(to.parent_path()));
  ZEROD_ASSIGN_OR_RETURN(File copy, File::Create(to));
  for (std::string piece; copy.size() < source.size(); progress(copy.size())) {
    piece.resize(std::min(kPieceBytes, source.size() - copy.size()));
    ZEROD_RETURN_IF_ERROR(source.ReadAt(copy.size(), piece));
    ZEROD_RETURN_IF_ERROR(copy.Append(piece));
  }
  return copy.Sync();
}

absl::Status CopyFolder(const fs::path& from, const fs::path& to, std::string_view last) {
  ZEROD_ASSIGN_OR_RETURN(std::vector<std::string> names, FileSystem::Real().List(from));
  std::ranges::partition(names, [last](const std::string& name) { return name != last; });
  for (const std::string& name : names) {
    ZEROD_ASSIGN_OR_RETURN(const FileSystem::Info info, FileSystem::Real().Examine(from / name));
    ZEROD_RETURN_IF_ERROR(info.is_directory ? CopyFolder(from / name, to / name)
                                            : CopyToNewFile(from / name, to / name));
  }
  return absl::OkStatus();
}

absl::Status CreateDirectories(const fs::path& dir, FileSystem& system) {
  if (IsUrl(dir.native()) || IsDirectory(dir, system)) return absl::OkStatus();
  const fs::path parent = dir.has_parent_path() ? dir.parent_path() : ".";
  if (parent != dir && !system.Examine(parent).ok()) {
    ZEROD_RETURN_IF_ERROR(CreateDirectories(parent, system));
  }
  if (const absl::Status created = system.CreateDirectory(dir);
      !created.ok() && !IsDirectory(dir, system)) {  // Another process may have been first.
    return absl::IsAlreadyExists(created) ? absl::FailedPreconditionError(created.message())
                                          : created;
  }
  const absl::Status synced = system.SyncDirectory(parent);
  // Syncing a folder takes the right to read it, and creating one in it does not.
  return absl::IsPermissionDenied(synced) ? absl::OkStatus() : synced;
}

absl::Status SwapDirectories(const fs::path& from, const fs::path& to, const fs::path& aside,
                             FileSystem& system) {
  absl::Status status = system.Exchange(from, to);
  if (!absl::IsUnimplemented(status)) return status;
  ZEROD_RETURN_IF_ERROR(system.Rename(to, aside));
  status = system.Rename(from, to);
  system.Rename(aside, status.ok() ? from : to).IgnoreError();
  return status;
}

absl::Status RemoveAll(const fs::path& path, FileSystem& system) {
  absl::Status status;
  const absl::StatusOr<FileSystem::Info> info = system.Examine(path);
  if (info.ok() && info->is_directory && !info->is_link) {
    const absl::StatusOr<std::vector<std::string>> names = system.List(path);
    // A store would not refuse to remove the folder.
    if (!names.ok() && IsUrl(path.native())) return names.status();
    for (const std::string& name : names.value_or(std::vector<std::string>())) {
      status.Update(RemoveAll(path / name, system));
    }
  }
  status.Update(info.ok() ? system.Remove(path) : info.status());
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

bool IsFile(const fs::path& path, FileSystem& system) {
  return system.Examine(path).value_or(FileSystem::Info()).is_file;
}

bool IsDirectory(const fs::path& path, FileSystem& system) {
  return system.Examine(path).value_or(FileSystem::Info()).is_directory;
}

absl::Status RefuseGitLfsPointer(const fs::path& path, std::string_view start) {
  if (!start.starts_with("version https://git-lfs.github.com/spec/")) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      path.string(), " is a Git LFS pointer, not the file itself. Run `git lfs pull` there"));
}

}  // namespace zerod
