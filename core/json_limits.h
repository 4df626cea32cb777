// What any JSON that zerod reads may hold. A parsed value takes up to a hundred times the bytes of
// its text, and copying or printing one recurses, so the text is measured before it is parsed.

#ifndef ZEROD_CORE_JSON_LIMITS_H_
#define ZEROD_CORE_JSON_LIMITS_H_

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace zerod {

inline constexpr int kMaxJsonDepth = 32;

// Of a config, and of a model's config.json.
inline constexpr size_t kMaxSettingsBytes = size_t{1} << 20;
inline constexpr int64_t kMaxSettingsValues = 10'000;
inline constexpr size_t kMaxSettingsKeyBytes = 256;  // With its sections and their dots.
// A vocabulary of 262,144 tokens, with its merges, has two million.
inline constexpr int64_t kMaxTokenizerValues = 8'000'000;

// These errors read on from the document's name.

inline absl::Status NestedTooDeeply() {
  return absl::InvalidArgumentError(
      absl::StrCat("is nested too deeply: the limit is ", kMaxJsonDepth, " levels"));
}

inline absl::Status TooManyValues(int64_t limit) {
  return absl::InvalidArgumentError(absl::StrCat("has more than the limit of ", limit, " values"));
}

inline absl::Status CheckSettingsSize(std::string_view text) {
  if (text.size() <= kMaxSettingsBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("is larger than the limit of ", kMaxSettingsBytes >> 20, " MiB"));
}

// For JSON with no comments. It leaves every other fault to the parser.
inline absl::Status CheckJsonLimits(std::string_view text, int64_t max_values) {
  int64_t depth = 0;
  int64_t values = 1;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++at;
    } else if (c == '}' || c == ']') {
      --depth;
    } else if (c == '{' || c == '[' || c == ',') {
      if (c != ',' && ++depth > kMaxJsonDepth) return NestedTooDeeply();
      if (++values > max_values) return TooManyValues(max_values);
    }
  }
  return absl::OkStatus();
}

}  // namespace zerod

#endif  // ZEROD_CORE_JSON_LIMITS_H_
