// Rows that the user has tokenized.

#ifndef ZEROD_DATA_ROWS_ID_ROWS_H_
#define ZEROD_DATA_ROWS_ID_ROWS_H_

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "data/rows/row_json.h"

namespace zerod {

// A token for which any of these has 0 is no target.
inline constexpr std::array<std::string_view, 3> kTargetMasks = {"completion_mask",
                                                                 "assistant_masks", "loss_mask"};

struct IdRow {
  // Without the padding that an attention_mask marks at either end. Never empty.
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  bool had_labelled_padding = false;
  bool was_cut = false;
};

// Gives a row's column by its name, or null.
using ColumnReader = absl::FunctionRef<const RowJson&(std::string_view)>;

// From `input_ids`, and any of `labels`, `attention_mask` and kTargetMasks. Each is a list, or a
// string that holds one. It keeps `max_tokens` at most, unless that is 0.
absl::StatusOr<IdRow> ReadIdRow(ColumnReader column, int64_t vocab, int64_t max_tokens);

}  // namespace zerod

#endif  // ZEROD_DATA_ROWS_ID_ROWS_H_
