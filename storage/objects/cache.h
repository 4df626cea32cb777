// This host's copies of objects, for all that needs a real file: models, data, logs and results.
// Each function leaves a path alone that is no URL.

#ifndef ZEROD_STORAGE_OBJECTS_CACHE_H_
#define ZEROD_STORAGE_OBJECTS_CACHE_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace zerod {

// ZEROD_CACHE, or zerod in the user's folder of caches. It has no links in it.
const std::filesystem::path& CacheDir();

// Where the copy is kept. `path` has passed CheckUrl().
std::filesystem::path LocalPath(const std::filesystem::path& path);
// `text` with the URL in place of each LocalPath().
std::string WithUrls(std::string_view text);

struct DownloadOptions {
  // Of a folder's files, by their paths within it.
  std::function<bool(const std::filesystem::path&)> wanted = [](const auto&) { return true; };
  std::function<void(std::string_view url, int64_t bytes, int64_t total)> progress = [](auto, auto,
                                                                                        auto) {};
};

// Brings the copy of a file or a folder up to date: it fetches what has changed, and removes the
// copies of objects that are gone. NotFound if nothing is there. A host's processes take turns.
absl::Status Download(const std::filesystem::path& path, const DownloadOptions& options = {});
absl::Status DownloadIfThere(const std::filesystem::path& path,
                             const DownloadOptions& options = {});
// Stores the copy of a file or a folder, if there is one. It removes nothing. The smallest files go
// last, so that a model is not loadable while it is incomplete.
absl::Status Upload(const std::filesystem::path& path);
// The same, and then frees the copy.
absl::Status UploadAndForget(const std::filesystem::path& path);

}  // namespace zerod

#endif  // ZEROD_STORAGE_OBJECTS_CACHE_H_
