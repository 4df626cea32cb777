// A quick look at the data, for `zerod plan`.

#ifndef ZEROD_DATA_PREVIEW_H_
#define ZEROD_DATA_PREVIEW_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/data_request.h"

namespace zerod {

struct DataPreview {
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t longest_row = 0;
  // Otherwise only the data's start was read. The counts are then scaled by the files' sizes, and
  // the warnings are those of the start.
  bool exact = true;
  std::string summary;  // One line.
  // The first example as the model sees it, with its targets inside ⟦ ⟧. Valid UTF-8. It shows ids
  // if the model has no tokenizer.
  std::string marked_row;
  std::vector<std::string> warnings;
};

// Tokenizes about 1 MiB of each source, and writes nothing.
absl::StatusOr<DataPreview> PreviewData(DataRequest request);

}  // namespace zerod

#endif  // ZEROD_DATA_PREVIEW_H_
