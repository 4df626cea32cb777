// DeepSpeed's three batch keys, of which any two give the third.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/config/config_keys.h"
#include "core/config/config_values.h"

namespace zerod {
namespace {

constexpr int kMaxWorkers = 65536;

// "8 or 12": the positive multiples of `unit` on either side of `n`, which is not one.
std::string NearestMultiples(int64_t n, int64_t unit) {
  const int64_t below = n / unit * unit;
  return below == 0 ? absl::StrCat(unit) : absl::StrCat(below, " or ", below + unit);
}

std::string WithSource(std::string_view path, JsonLeaf leaf) {
  if (leaf.origin.empty()) leaf.origin = "the config";
  return DescribeValue(path, leaf);
}

}  // namespace

int64_t DataParallelSize(const FlatJson& values, int workers) {
  int64_t group = 1;
  for (const std::string_view path : kModelParallelKeys) {
    if (const JsonLeaf* size = FindLeaf(values, path)) group = std::max(group, size->whole());
  }
  return std::max<int64_t>(workers / group, 1);
}

int64_t LargestDivisor(int64_t n, int64_t limit) {
  int64_t divisor = std::clamp<int64_t>(limit, 1, n);
  while (n % divisor != 0) --divisor;
  return divisor;
}

absl::StatusOr<BatchShape> ReadBatchShape(const FlatJson& values, int workers) {
  if (workers < 1 || workers > kMaxWorkers) {
    return absl::InvalidArgumentError(
        absl::StrCat("a job has from 1 to ", kMaxWorkers, " workers, not ", workers));
  }
  const JsonLeaf* batch = FindLeaf(values, kBatchKey);
  const JsonLeaf* micro = FindLeaf(values, kMicroBatchKey);
  const JsonLeaf* accumulation = FindLeaf(values, kAccumulationKey);
  const int64_t sharers = DataParallelSize(values, workers);
  const int64_t micro_batches = (accumulation != nullptr ? accumulation->whole() : 1) * sharers;
  const int64_t rows = micro != nullptr ? micro->whole() : 1;
  if (batch == nullptr) {
    if (rows * micro_batches <= kMaxBatchRows) return BatchShape{rows, micro_batches};
    return absl::InvalidArgumentError(absl::StrCat(kMicroBatchKey, " times ", kAccumulationKey,
                                                   " times the workers is ", rows * micro_batches,
                                                   " rows: a step has at most ", kMaxBatchRows));
  }

  const int64_t total = batch->whole();
  const std::string described = WithSource(kBatchKey, *batch);
  if (micro == nullptr) {
    if (accumulation != nullptr && total % micro_batches != 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          described, " is not a multiple of ", WithSource(kAccumulationKey, *accumulation),
          " times ", sharers, " worker(s): make it ", NearestMultiples(total, micro_batches),
          ", or add --set ", kAccumulationKey, "=null"));
    }
    const int64_t share = LargestDivisor(total, total / micro_batches);
    return BatchShape{share, total / share};
  }

  if (accumulation != nullptr && total != rows * micro_batches) {
    return absl::InvalidArgumentError(absl::StrCat(
        described, " is not ", WithSource(kMicroBatchKey, *micro), " times ",
        WithSource(kAccumulationKey, *accumulation), " times ", sharers, " worker(s): make it ",
        rows * micro_batches, ", or add --set ", kAccumulationKey, "=null"));
  }
  if (total % rows != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(described, " is not a multiple of ", WithSource(kMicroBatchKey, *micro),
                     ": make the batch ", NearestMultiples(total, rows), ", or the micro-batch ",
                     LargestDivisor(total, rows)));
  }
  return BatchShape{rows, total / rows};
}

}  // namespace zerod
