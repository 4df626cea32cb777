#include "host/sandbox/roots.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "host/environment.h"
#include "storage/files.h"
#include "storage/objects/cache.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// A path a line.
constexpr char kWritableVariable[] = "ZEROD_JOB_ROOTS";
constexpr char kReadOnlyVariable[] = "ZEROD_JOB_READ_ROOTS";

std::string Join(const std::vector<fs::path>& paths, std::string_view separator) {
  return absl::StrJoin(paths, separator,
                       [](std::string* out, const fs::path& path) { *out += path.native(); });
}

std::vector<fs::path> PathsIn(const char* variable) {
  const std::vector<std::string> lines =
      absl::StrSplit(Variable(variable), '\n', absl::SkipEmpty());
  return {lines.begin(), lines.end()};
}

absl::StatusOr<std::vector<fs::path>> Folders(const std::vector<std::string>& names) {
  std::vector<fs::path> folders;
  for (const std::string& name : names) {
    if (IsUrl(name)) {
      ZEROD_RETURN_IF_ERROR(CheckUrl(name));
      folders.emplace_back(absl::StripSuffix(name, "/"));
      continue;
    }
    std::error_code error;
    const fs::path& folder = folders.emplace_back(fs::canonical(name, error));
    if (error || !fs::is_directory(folder, error)) {
      return absl::InvalidArgumentError(absl::StrCat("the root ", name, " is not a folder"));
    }
    if (absl::StrContains(folder.native(), '\n')) {
      return absl::InvalidArgumentError(absl::StrCat("the root ", name, " has a line break"));
    }
  }
  return folders;
}

// Where the kernel would arrive. Unlike fs::weakly_canonical(), it also follows a link whose target
// is missing, and one that comes after "missing/..": creating a file would follow both.
absl::StatusOr<fs::path> Resolve(const fs::path& path) {
  constexpr int kMostLinks = 40;
  if (IsUrl(path.native())) {
    ZEROD_RETURN_IF_ERROR(CheckUrl(path.native()));
    return path;
  }
  if (!path.is_absolute() || absl::StrContains(path.native(), '\0')) {
    return absl::InvalidArgumentError(absl::StrCat("'", absl::Utf8SafeCEscape(path.native()),
                                                   "' is not an absolute path on the workers"));
  }
  fs::path reached = "/";
  std::deque<fs::path> ahead(path.begin(), path.end());
  for (int links = 0; !ahead.empty();) {
    const fs::path name = std::move(ahead.front());
    ahead.pop_front();
    if (name.empty() || name == ".") continue;
    const fs::path next = name == ".." ? reached.parent_path() : reached / name;
    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(next, not_a_link);
    if (not_a_link) {
      reached = next;
    } else if (++links > kMostLinks) {
      return absl::InvalidArgumentError(absl::StrCat(path.native(), " is a loop of links"));
    } else {
      ahead.insert(ahead.begin(), target.begin(), target.end());
    }
  }
  return reached;
}

const fs::path* Holder(const std::vector<fs::path>& roots, const fs::path& real) {
  const auto found = std::ranges::find_if(roots, [&real](const fs::path& root) {
    return std::ranges::mismatch(root, real).in1 == root.end();
  });
  return found == roots.end() ? nullptr : &*found;
}

}  // namespace

absl::StatusOr<Roots> Roots::Of(const std::vector<std::string>& writable,
                                const std::vector<std::string>& read_only) {
  Roots roots;
  ZEROD_ASSIGN_OR_RETURN(roots.writable_, Folders(writable));
  ZEROD_ASSIGN_OR_RETURN(roots.read_only_, Folders(read_only));
  if (!roots.has_urls()) return roots;
  ZEROD_RETURN_IF_ERROR(CreateDirectories(CacheDir()));
  roots.writable_.push_back(CacheDir());
  return roots;
}

bool Roots::has_urls() const {
  const auto is_url = [](const fs::path& root) { return IsUrl(root.native()); };
  return std::ranges::any_of(writable_, is_url) || std::ranges::any_of(read_only_, is_url);
}

std::map<std::string, std::string> Roots::ToEnvironment() const {
  return {{kWritableVariable, Join(writable_, "\n")}, {kReadOnlyVariable, Join(read_only_, "\n")}};
}

Roots Roots::FromEnvironment() {
  Roots roots;
  roots.writable_ = PathsIn(kWritableVariable);
  roots.read_only_ = PathsIn(kReadOnlyVariable);
  return roots;
}

absl::StatusOr<fs::path> Roots::Find(const fs::path& path, Access access) const {
  ZEROD_ASSIGN_OR_RETURN(const fs::path real, Resolve(path));
  if (!limited()) return real.root_path();
  if (const fs::path* root = Holder(writable_, real)) return *root;
  const fs::path* read_only = Holder(read_only_, real);
  if (read_only != nullptr && access == Access::kRead) return *read_only;
  // It does not say where a link outside leads, which is not the job's to know.
  const std::string verb = real == path || real / "" == path ? " is " : " leads ";
  if (read_only != nullptr) {
    return absl::PermissionDeniedError(absl::StrCat(
        path.native(), verb, "below ", read_only->native(), ", which the worker may only read"));
  }
  std::vector<fs::path> allowed = writable_;
  if (access == Access::kRead) allowed.insert(allowed.end(), read_only_.begin(), read_only_.end());
  return absl::PermissionDeniedError(
      absl::StrCat(path.native(), verb, "outside the worker's roots (", Join(allowed, ", "), ")"));
}

absl::Status Roots::CheckTree(const fs::path& path, Access access) const {
  if (!limited()) return absl::OkStatus();
  std::set<fs::path> seen;
  for (std::vector<fs::path> ahead = {path}; !ahead.empty();) {
    const fs::path next = std::move(ahead.back());
    ahead.pop_back();
    ZEROD_RETURN_IF_ERROR(Find(next, access).status());
    if (IsUrl(next.native())) continue;
    ZEROD_ASSIGN_OR_RETURN(fs::path real, Resolve(next));
    if (!seen.insert(std::move(real)).second) continue;
    // What is no folder, or cannot be listed, is for whoever reads it to report.
    std::error_code error;
    for (fs::directory_iterator entry(next, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
      std::error_code gone;
      if (entry->is_symlink(gone) || entry->is_directory(gone)) ahead.push_back(entry->path());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Descriptor> Roots::Open(const fs::path& path, Access access) const {
  const bool writes = access == Access::kWrite;
  const std::string cannot = absl::StrCat("cannot ", writes ? "write " : "read ", path.native());
  ZEROD_RETURN_IF_ERROR(Find(path, access).status());
  ZEROD_ASSIGN_OR_RETURN(const fs::path real, Resolve(path));
  ZEROD_ASSIGN_OR_RETURN(const fs::path root, Find(real, access));
  // From the root down, a name at a time, and through no link.
  Descriptor at(open(root.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!at.valid()) return absl::ErrnoToStatus(errno, cannot);
  const fs::path below = real.lexically_relative(root);
  if (below.empty() || *below.begin() == "..") return absl::PermissionDeniedError(cannot);
  for (const fs::path& name : below.parent_path()) {
    if (writes) mkdirat(at.get(), name.c_str(), 0777);
    Descriptor next(openat(at.get(), name.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (!next.valid()) return absl::ErrnoToStatus(errno, cannot);
    at = std::move(next);
  }
  // O_NONBLOCK, or a named pipe would wait for its other end.
  Descriptor file(
      openat(at.get(), below.filename().c_str(),
             (writes ? O_RDWR | O_CREAT : O_RDONLY) | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666));
  if (!file.valid()) return absl::ErrnoToStatus(errno, cannot);
  struct stat info{};
  if (fstat(file.get(), &info) == 0 && S_ISREG(info.st_mode)) return file;
  return absl::InvalidArgumentError(absl::StrCat(cannot, ": it is not a regular file"));
}

}  // namespace zerod
