#include "storage/objects/cache.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "storage/activity.h"
#include "storage/file_lock.h"
#include "storage/files.h"
#include "storage/hasher.h"
#include "storage/objects/object_store.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// Has a file for each copy that was downloaded, with the same path.
constexpr char kStamps[] = "stamps";

fs::path InCache(const char* folder, const fs::path& url) {
  return CacheDir() / folder / absl::StripSuffix(url.native().substr(kUrlScheme.size()), "/");
}

fs::path StampPath(const fs::path& url) { return InCache(kStamps, url); }

// It changes with the object, and with the copy.
std::string StampOf(const ObjectStore::Object& object) {
  std::error_code missing;
  const fs::file_time_type changed = fs::last_write_time(LocalPath(object.path), missing);
  return absl::StrCat(object.etag, " ", object.bytes, " ",
                      static_cast<int64_t>(changed.time_since_epoch().count()));
}

// Without the hidden ones, which are not yet complete.
std::vector<fs::path> FilesAt(const fs::path& path) {
  if (IsFile(path)) return {path};
  std::vector<fs::path> files;
  for (const std::string& name :
       FileSystem::Real().List(path).value_or(std::vector<std::string>())) {
    if (!name.starts_with('.')) std::ranges::move(FilesAt(path / name), std::back_inserter(files));
  }
  return files;
}

absl::StatusOr<std::unique_ptr<FileLock>> AwaitTurn(const fs::path& url) {
  const Activity waiting;
  const fs::path file =
      CacheDir() / "locks" / absl::StrCat(absl::Hex(Checksum(LocalPath(url).native())));
  ZEROD_RETURN_IF_ERROR(CreateDirectories(file.parent_path()));
  for (;; absl::SleepFor(absl::Milliseconds(20))) {
    auto lock = FileLock::Take(file, FileLock::Mode::kExclusive);
    if (!absl::IsAborted(lock.status())) return lock;
  }
}

}  // namespace

const fs::path& CacheDir() {
  static const absl::NoDestructor<fs::path> dir([] {
    const auto below = [](const char* variable, const char* rest) {
      const char* value = std::getenv(variable);
      return value == nullptr || *value == 0 ? fs::path() : fs::path(value) / rest;
    };
    fs::path chosen = below("ZEROD_CACHE", "");
    if (chosen.empty()) chosen = below("XDG_CACHE_HOME", "zerod");
    if (chosen.empty()) chosen = below("HOME", ".cache/zerod");
    if (chosen.empty()) chosen = "/tmp/zerod-cache";
    std::error_code unusable;  // Its first use says why.
    const fs::path real = fs::weakly_canonical(fs::absolute(chosen, unusable), unusable);
    return (unusable ? chosen : real / "").parent_path();
  }());
  return *dir;
}

fs::path LocalPath(const fs::path& path) {
  return IsUrl(path.native()) ? InCache("s3", path) : path;
}

std::string WithUrls(std::string_view text) {
  return absl::StrReplaceAll(text, {{(CacheDir() / "s3/").native(), kUrlScheme}});
}

absl::Status Download(const fs::path& path, const DownloadOptions& options) {
  if (!IsUrl(path.native())) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(CheckUrl(path.native()));
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<FileLock> turn, AwaitTurn(path));
  ZEROD_ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> objects, ListObjectsAt(path));
  std::set<fs::path> current;
  for (const ObjectStore::Object& object : objects) current.insert(StampPath(object.path));
  for (const fs::path& stamp : FilesAt(StampPath(path))) {
    if (current.contains(stamp)) continue;
    ZEROD_RETURN_IF_ERROR(
        RemoveAll(CacheDir() / "s3" / stamp.lexically_relative(CacheDir() / kStamps)));
    ZEROD_RETURN_IF_ERROR(RemoveAll(stamp));
  }
  if (objects.empty()) return absl::NotFoundError("there is no " + path.native());
  for (const ObjectStore::Object& object : objects) {
    if (!options.wanted(object.path.lexically_relative(path)) ||
        ReadFile(StampPath(object.path)).value_or("") == StampOf(object)) {
      continue;
    }
    ZEROD_RETURN_IF_ERROR(CheckUrl(object.path.native()));
    ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(LocalPath(object.path)));
    ZEROD_RETURN_IF_ERROR(CopyToNewFile(object.path, staged.path(), [&](int64_t bytes) {
      options.progress(object.path.native(), bytes, object.bytes);
    }));
    ZEROD_RETURN_IF_ERROR(staged.Publish());
    staged.RemoveAbandoned();
    ZEROD_RETURN_IF_ERROR(WriteFileAtomically(StampPath(object.path), StampOf(object)));
  }
  return absl::OkStatus();
}

absl::Status DownloadIfThere(const fs::path& path, const DownloadOptions& options) {
  const absl::Status status = Download(path, options);
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::Status Upload(const fs::path& path) {
  if (!IsUrl(path.native())) return absl::OkStatus();
  std::vector<fs::path> files = FilesAt(LocalPath(path));
  std::ranges::sort(files, std::greater(), [](const fs::path& file) {
    std::error_code gone;
    return fs::file_size(file, gone);
  });
  for (const fs::path& file : files)
    ZEROD_RETURN_IF_ERROR(CopyToNewFile(file, WithUrls(file.native())));
  return absl::OkStatus();
}

absl::Status UploadAndForget(const fs::path& path) {
  if (!IsUrl(path.native())) return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(Upload(path));
  return RemoveAll(LocalPath(path));
}

}  // namespace zerod
