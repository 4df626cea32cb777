// Rows that the user has tokenized.

#ifndef ZEROD_DATA_ROWS_ID_ROWS_H_
#define ZEROD_DATA_ROWS_ID_ROWS_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "data/rows/row_json.h"

namespace zerod {

struct IdRow {
  // Without the padding that an attention_mask marks at either end. Never empty.
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  bool had_labelled_padding = false;
};

// From `input_ids`, `labels` and `attention_mask`, of which the last two may be null.
absl::StatusOr<IdRow> ReadIdRow(const RowJson& id_list, const RowJson& label_list,
                                const RowJson& mask_list, int64_t vocab);

}  // namespace zerod

#endif  // ZEROD_DATA_ROWS_ID_ROWS_H_
