// What every reader of data refuses, and how it says so.

#ifndef ZEROD_DATA_READERS_BAD_DATA_H_
#define ZEROD_DATA_READERS_BAD_DATA_H_

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "data/tokenizer/unicode.h"

namespace zerod {

inline constexpr size_t kMaxRowBytes = size_t{64} << 20;
inline constexpr size_t kMaxRowDepth = 64;
inline constexpr size_t kMaxRowKeys = 10'000;  // In one object, or columns in a table.

template <typename... Parts>
absl::Status BadData(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// A key, for a message. It ends between two characters.
inline std::string Shortened(std::string_view key) {
  constexpr size_t kLongestKey = 60;
  return std::string(key.substr(0, ValidUtf8Length(key.substr(0, kLongestKey))));
}

inline std::string RowTooLarge() {
  return absl::StrCat("the row is larger than the limit of ", kMaxRowBytes >> 20, " MiB");
}

}  // namespace zerod

#endif  // ZEROD_DATA_READERS_BAD_DATA_H_
