// The tasks on what a job has written.

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "job/output/run_id.h"
#include "models/hf/export_checkpoint.h"
#include "rpc/convert.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/checkpoint/layout.h"
#include "storage/descriptor.h"
#include "storage/files.h"
#include "storage/objects/cache.h"
#include "storage/objects/object_store.h"
#include "worker/link/worker_log.h"
#include "worker/tasks/tasks.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using enum Roots::Access;

constexpr size_t kMostFiles = 10000;

absl::Status NotInFolder(const v1::ListTask& task) {
  return absl::NotFoundError(absl::StrCat("there is no ", task.path(), " in ", task.dir()));
}

// A job's folder, as a root of its own: whoever may see one job may not see all that the worker
// does.
absl::StatusOr<Roots> JobFolder(const std::string& dir, TaskContext& context) {
  ZEROD_RETURN_IF_ERROR(context.Decline(context.roots.Find(dir, kRead).status()));
  if (!IsDirectory(dir)) return context.Decline(NotHere(dir));
  ZEROD_ASSIGN_OR_RETURN(Roots folder, Roots::Of({dir}, {}));
  ZEROD_RETURN_IF_ERROR(context.roots.Find(folder.writable()[0], kRead).status());
  return folder;
}

absl::Status CheckInside(const Roots& folder, const fs::path& path) {
  absl::Status status = folder.Find(path, kRead).status();
  if (!absl::IsPermissionDenied(status)) return status;
  return absl::InvalidArgumentError(absl::StrCat(path.native(), " leads out of the job's folder"));
}

// `path` has passed CheckResultPath().
absl::StatusOr<fs::path> StoredPath(const std::string& dir, const std::string& path,
                                    TaskContext& context) {
  const fs::path inner = fs::path(path).lexically_normal();
  fs::path url = inner.empty() || inner == "." ? fs::path(dir) : dir / inner;
  ZEROD_RETURN_IF_ERROR(context.Decline(context.roots.Find(url, kRead).status()));
  return url;
}

absl::Status ReadStored(const v1::ReadTask& task, TaskContext& context) {
  constexpr int64_t kAheadBytes = int64_t{64} << 20;
  ZEROD_ASSIGN_OR_RETURN(const fs::path url, StoredPath(task.dir(), task.path(), context));
  ZEROD_ASSIGN_OR_RETURN(const File file, File::Open(task.from_cache() ? LocalPath(url) : url));
  std::string ahead;
  int64_t start = 0;
  return context.channel.Send(file.size(), task.offset(), [&](int64_t offset, std::span<char> out) {
    if (offset + std::ssize(out) > start + std::ssize(ahead)) {
      start = offset;
      ahead.resize(std::min(kAheadBytes, file.size() - start));
      ZEROD_RETURN_IF_ERROR(file.ReadAt(start, ahead));
    }
    ahead.copy(out.data(), out.size(), offset - start);
    return absl::OkStatus();
  });
}

using Sizes = std::map<std::string, int64_t>;  // By the path within the job's folder.

absl::StatusOr<Sizes> ListStored(const v1::ListTask& task, TaskContext& context) {
  ZEROD_ASSIGN_OR_RETURN(const fs::path top, StoredPath(task.dir(), task.path(), context));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> objects, ListObjectsAt(top));
  if (objects.empty()) return NotInFolder(task);
  Sizes sizes;
  for (const ObjectStore::Object& object : objects)
    sizes[object.path.lexically_relative(task.dir())] = object.bytes;
  return sizes;
}

absl::StatusOr<Sizes> ListOnDisk(const v1::ListTask& task, TaskContext& context) {
  ZEROD_ASSIGN_OR_RETURN(const Roots folder, JobFolder(task.dir(), context));
  const fs::path top = fs::path(task.dir()) / task.path();
  ZEROD_RETURN_IF_ERROR(CheckInside(folder, top));
  if (absl::IsNotFound(FileSystem::Real().Examine(top).status())) {
    return NotInFolder(task);
  }
  Sizes sizes;
  // A running job's files come and go, and a hidden one is not yet complete.
  const auto add = [&](const fs::path& path) {
    if (!CheckInside(folder, path).ok()) return;
    std::error_code not_a_file;
    const auto bytes = static_cast<int64_t>(fs::file_size(path, not_a_file));
    if (!not_a_file) sizes[path.lexically_relative(task.dir()).lexically_normal()] = bytes;
  };
  add(top);
  for (std::vector<fs::path> ahead = {top}; !ahead.empty() && sizes.size() <= kMostFiles;) {
    const fs::path dir = std::move(ahead.back());
    ahead.pop_back();
    const absl::StatusOr<std::vector<std::string>> names =
        IsDirectory(dir) ? FileSystem::Real().List(dir) : std::vector<std::string>();
    if (absl::IsNotFound(names.status())) continue;
    ZEROD_RETURN_IF_ERROR(names.status());
    for (const std::string& name : *names) {
      if (name.starts_with('.')) continue;
      std::error_code gone;
      if (fs::is_directory(fs::symlink_status(dir / name, gone))) ahead.push_back(dir / name);
      add(dir / name);
    }
  }
  return sizes;
}

}  // namespace

absl::Status NotHere(const fs::path& path) {
  return absl::NotFoundError(absl::StrCat("the worker has no ", path.native()));
}

absl::Status TaskContext::Reach(const fs::path& path, Roots::Access access) {
  ZEROD_RETURN_IF_ERROR(Decline(roots.CheckTree(path, access)));
  if (access == kWrite) return absl::OkStatus();
  if (IsUrl(path.native())) return Decline(FileSystem::Real().Examine(path).status());
  std::error_code ignored;
  return fs::exists(path, ignored) ? absl::OkStatus() : Decline(NotHere(path));
}

absl::Status BlameRetention(const absl::Status& status, const fs::path& checkpoint) {
  if (status.ok() || absl::IsPermissionDenied(status) || IsDirectory(checkpoint) ||
      !IsDirectory(checkpoint.parent_path())) {
    return status;
  }
  return absl::NotFoundError(absl::StrCat(
      "there is no checkpoint ", checkpoint.native(),
      ". A job that runs removes its older ones: pause it first, or raise --keep-checkpoints"));
}

absl::Status CheckFolder(const v1::JobFolder& folder, TaskContext& context) {
  const bool readable = context.roots.Find(folder.dir(), kRead).ok() &&
                        (IsUrl(folder.dir()) || IsDirectory(folder.dir()));
  return readable ? CheckRunId(folder.dir(), folder.run_id()) : absl::OkStatus();
}

absl::Status Export(const v1::ExportTask& task, TaskContext& context) {
  ZEROD_ASSIGN_OR_RETURN(const Precision precision, FromProto(task.precision()));
  ZEROD_RETURN_IF_ERROR(BlameRetention(context.Reach(task.checkpoint(), kRead), task.checkpoint()));
  ZEROD_RETURN_IF_ERROR(context.Reach(task.out_dir(), kWrite));
  // The folder is staged beside its destination.
  ZEROD_RETURN_IF_ERROR(
      context.Decline(context.roots.Find(LocalPath(task.out_dir()) / "..", kWrite).status()));
  const StopSignals::Handler handler(context.signals, [] {});
  ExportOptions options{.source = task.checkpoint(), .out = task.out_dir(), .precision = precision};
  options.trust_remote_code = true;  // A worker that runs Python at all runs any.
  options.cancelled = [&] { return context.signals.received() != 0; };
  options.may_read = [&](const fs::path& dir) { return context.roots.CheckTree(dir, kRead).ok(); };
  return BlameRetention(ExportCheckpoint(options).status(), task.checkpoint());
}

absl::Status Delete(const v1::DeleteTask& task, TaskContext& context) {
  const fs::path checkpoint = task.checkpoint();
  const fs::path root = checkpoint.parent_path();
  const std::string tag = checkpoint.filename();
  ZEROD_RETURN_IF_ERROR(CheckTag(tag));
  ZEROD_RETURN_IF_ERROR(context.Decline(context.roots.Find(root, kWrite).status()));
  if (!IsDirectory(root)) return context.Decline(NotHere(root));
  FileSystem& system = FileSystem::Real();
  const absl::StatusOr<FileSystem::Info> info = system.Examine(checkpoint);
  if (absl::IsNotFound(info.status())) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(info.status());
  // Of a link, only the link goes.
  if (!info->is_link && !IsCheckpointFolder(checkpoint, system)) {
    return absl::FailedPreconditionError(absl::StrCat(task.checkpoint(), " is not a checkpoint"));
  }
  return DeleteFromRoot(root, {tag, tag}, system);
}

absl::Status Read(const v1::ReadTask& task, TaskContext& context) {
  if (task.dir().empty() && task.path().empty()) {
    const int64_t end = lseek(context.worker_log, 0, SEEK_END);
    const int64_t offset = task.offset() < 0 ? end + task.offset() : task.offset();
    return context.channel.SendFile(context.worker_log,
                                    std::max({offset, end - WorkerLog::kKeptBytes, int64_t{0}}));
  }
  if (IsUrl(task.dir())) return ReadStored(task, context);
  ZEROD_ASSIGN_OR_RETURN(const Roots folder, JobFolder(task.dir(), context));
  const fs::path path = fs::path(task.dir()) / task.path();
  ZEROD_RETURN_IF_ERROR(CheckInside(folder, path));
  const absl::StatusOr<Descriptor> file = folder.Open(path, kRead);
  if (!file.ok())
    return absl::IsNotFound(file.status()) ? context.Decline(file.status()) : file.status();
  return context.channel.SendFile(file->get(), task.offset());
}

absl::Status List(const v1::ListTask& task, TaskContext& context) {
  ZEROD_ASSIGN_OR_RETURN(const Sizes sizes,
                         IsUrl(task.dir()) ? ListStored(task, context) : ListOnDisk(task, context));
  if (sizes.size() > kMostFiles) {
    return absl::ResourceExhaustedError(
        absl::StrCat(task.dir(), "/", task.path(), " has more than ", kMostFiles, " files"));
  }
  for (const auto& [path, bytes] : sizes) {
    v1::FileInfo& file = *context.result.add_files();
    file.set_path(path);
    file.set_bytes(bytes);
  }
  return absl::OkStatus();
}

}  // namespace zerod
