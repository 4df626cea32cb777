// Which rows of the data each micro-batch holds. The run is one stream of rows, epoch after epoch,
// each epoch in an order of its own; no order is ever stored.

#ifndef ZEROD_CORE_BATCH_PLAN_H_
#define ZEROD_CORE_BATCH_PLAN_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "core/config/config.h"

namespace zerod {

// Consecutive rows of the data that come from one source, and their share of the stream.
struct DataPart {
  int64_t rows = 0;
  int64_t weight = 0;

  bool operator==(const DataPart&) const = default;
};

struct BatchPlan {
  BatchShape shape;
  int64_t dataset_rows = 0;
  bool shuffle = true;
  uint64_t seed = 0;
  // Where the stream ends, if the run is a number of epochs: the last step may be short.
  std::optional<int64_t> row_limit;
  // If there are any, each has epochs of its own, and they are interleaved evenly by weight.
  std::vector<DataPart> parts;

  // `step` counts from 1, and `micro_batch` from 0. Past `row_limit` there are fewer rows, or none.
  std::vector<int64_t> Rows(int64_t step, int64_t micro_batch) const;
};

}  // namespace zerod

#endif  // ZEROD_CORE_BATCH_PLAN_H_
