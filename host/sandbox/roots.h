// The folders below which a worker's jobs may read and write.
//
// Two things keep a job there. The checks here come first, and name the path that leads outside.
// Then each process that touches a job's files confines itself (confine.h), which also covers what
// no check has listed, and a link that is changed after its check.

#ifndef ZEROD_HOST_SANDBOX_ROOTS_H_
#define ZEROD_HOST_SANDBOX_ROOTS_H_

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/descriptor.h"

namespace zerod {

class Roots {
 public:
  enum class Access { kRead, kWrite };

  // With no folder at all, every path is allowed: `zerod train` runs only its own user's job.
  Roots() = default;
  // InvalidArgument unless each is a folder or a URL. With a URL, the CacheDir() is a last root.
  static absl::StatusOr<Roots> Of(const std::vector<std::string>& writable,
                                  const std::vector<std::string>& read_only);

  // How a worker hands its roots to the processes that it starts.
  std::map<std::string, std::string> ToEnvironment() const;
  static Roots FromEnvironment();

  bool limited() const { return !writable_.empty() || !read_only_.empty(); }
  bool has_urls() const;
  // With no links in them.
  const std::vector<std::filesystem::path>& writable() const { return writable_; }
  const std::vector<std::filesystem::path>& read_only() const { return read_only_; }

  // The root that holds what `path` leads to, through ".." and links. It need not exist.
  // PermissionDenied if there is none, and InvalidArgument if `path` is not absolute.
  absl::StatusOr<std::filesystem::path> Find(const std::filesystem::path& path,
                                             Access access) const;
  // The same for `path` and for all that can be reached from it, if it is a folder.
  absl::Status CheckTree(const std::filesystem::path& path, Access access) const;

  // Opens a regular file that no change of links can move outside meanwhile. With kWrite it is
  // created, and the folders above it.
  absl::StatusOr<Descriptor> Open(const std::filesystem::path& path, Access access) const;

 private:
  std::vector<std::filesystem::path> writable_;
  std::vector<std::filesystem::path> read_only_;
};

}  // namespace zerod

#endif  // ZEROD_HOST_SANDBOX_ROOTS_H_
