// Paths in an object store: s3://BUCKET/KEY.

#ifndef ZEROD_CORE_URL_H_
#define ZEROD_CORE_URL_H_

#include <string_view>

#include "absl/status/status.h"

namespace zerod {

inline constexpr std::string_view kUrlScheme = "s3://";

inline bool IsUrl(std::string_view path) { return path.starts_with(kUrlScheme); }
inline bool IsAbsoluteOrUrl(std::string_view path) { return path.starts_with('/') || IsUrl(path); }

// A host's cache has a file for each object, so a key must also be a plain relative path.
absl::Status CheckUrl(std::string_view url);

}  // namespace zerod

#endif  // ZEROD_CORE_URL_H_
