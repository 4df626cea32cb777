// From files to rows of tokens: one thread reads and packs, and the others parse and tokenize.

#ifndef ZEROD_DATA_READ_ROWS_H_
#define ZEROD_DATA_READ_ROWS_H_

#include <cstdint>
#include <functional>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/data_sources.h"
#include "data/rows/examples.h"
#include "data/rows/row_packer.h"
#include "data/warnings.h"

namespace zerod {

struct ReadOptions {
  RowSink sink;
  // Called now and then, on the caller's thread, with the part of the files' bytes that is done.
  std::function<void(double)> on_progress;
  // It stops after about this much text.
  int64_t max_bytes = std::numeric_limits<int64_t>::max();
};

struct ReadTotals {
  int64_t records = 0;  // The rows in the files.
  int64_t skipped = 0;  // Of those.
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t longest_row = 0;
  bool packed = false;
  bool stopped = false;  // By max_bytes.
  double part = 1;       // Of the files' bytes.
  std::set<int32_t> end_tokens;
  std::vector<std::string> warnings;

  // "1200 examples packed into 96 rows of up to 1024 tokens: 97311 tokens, 58% of them targets".
  std::string Describe() const;
};

// `warnings` are those of ChooseSources(). The error is the first in the data's order, or that
// there is nothing to train on.
absl::StatusOr<ReadTotals> ReadRows(const DataRequest& request, const std::vector<Source>& sources,
                                    Warnings warnings, ExampleMaker& maker,
                                    const ReadOptions& options);

}  // namespace zerod

#endif  // ZEROD_DATA_READ_ROWS_H_
