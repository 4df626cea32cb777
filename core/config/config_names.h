// Keys under names that the table lacks: older spellings, and mistakes.

#ifndef ZEROD_CORE_CONFIG_CONFIG_NAMES_H_
#define ZEROD_CORE_CONFIG_CONFIG_NAMES_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/config/flat_json.h"

namespace zerod {

// Gives keys that DeepSpeed knows under an older name their present one.
absl::StatusOr<FlatJson> RenameOldKeys(const FlatJson& values);

// The known key that a misspelt or misplaced `path` most likely means.
std::optional<std::string> NearestKey(std::string_view path);

}  // namespace zerod

#endif  // ZEROD_CORE_CONFIG_CONFIG_NAMES_H_
