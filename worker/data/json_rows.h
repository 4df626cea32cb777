// One line of JSON Lines data.

#ifndef ZEROD_WORKER_DATA_JSON_ROWS_H_
#define ZEROD_WORKER_DATA_JSON_ROWS_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

struct JsonRow {
  // Without the padding that an attention_mask marks at either end. Never empty.
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  bool had_labelled_padding = false;
  std::vector<std::string> unused_keys;
};

// An error says what is wrong, and leaves the file and the line to the caller.
absl::StatusOr<JsonRow> ParseJsonRow(std::string_view line, int64_t vocab);

}  // namespace zerod

#endif  // ZEROD_WORKER_DATA_JSON_ROWS_H_
