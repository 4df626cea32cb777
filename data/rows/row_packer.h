// Cuts running text into rows, and packs short examples together.

#ifndef ZEROD_DATA_ROWS_ROW_PACKER_H_
#define ZEROD_DATA_ROWS_ROW_PACKER_H_

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "data/data_request.h"
#include "data/rows/examples.h"
#include "data/token_cache.h"

namespace zerod {

using RowSink = std::function<absl::Status(TokenRow)>;

// Makes rows of examples, in bounded memory. The rows depend only on the examples and their order.
class RowPacker {
 public:
  RowPacker(const DataRequest& request, RowSink sink) : request_(request), sink_(std::move(sink)) {}

  absl::Status Add(Example example);
  absl::Status Finish();

 private:
  absl::Status AddRunningText(const std::vector<int32_t>& ids);
  absl::Status EndTextRow();
  absl::Status PackWaiting();

  const DataRequest& request_;
  RowSink sink_;
  std::vector<int32_t> text_row_;  // Runs on from one file into the next.
  int64_t text_rows_ = 0;
  std::vector<Example> waiting_;
  int64_t waiting_tokens_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_DATA_ROWS_ROW_PACKER_H_
