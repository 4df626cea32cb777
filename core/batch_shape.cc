// DeepSpeed's three batch keys, of which any two give the third.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/config_keys.h"
#include "core/config_values.h"

namespace zerod {
namespace {

constexpr int kMaxWorkers = 65536;

// "8 or 12": the positive multiples of `unit` on either side of `n`, which is not one.
std::string NearestMultiples(int64_t n, int64_t unit) {
  const int64_t below = n / unit * unit;
  return below == 0 ? absl::StrCat(unit) : absl::StrCat(below, " or ", below + unit);
}

}  // namespace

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
  const int64_t micro_batches = (accumulation != nullptr ? accumulation->whole() : 1) * workers;
  const int64_t rows = micro != nullptr ? micro->whole() : 1;
  if (batch == nullptr) {
    if (rows * micro_batches <= kMaxBatchRows) return BatchShape{rows, micro_batches};
    return absl::InvalidArgumentError(absl::StrCat(kMicroBatchKey, " times ", kAccumulationKey,
                                                   " times the workers is ", rows * micro_batches,
                                                   " rows: a step has at most ", kMaxBatchRows));
  }

  const int64_t total = batch->whole();
  const std::string described = DescribeValue(kBatchKey, *batch);
  if (micro == nullptr) {
    if (accumulation != nullptr && total % micro_batches != 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          described, " is not a multiple of ", DescribeValue(kAccumulationKey, *accumulation),
          " times ", workers, " worker(s): make it ", NearestMultiples(total, micro_batches),
          ", or remove ", kAccumulationKey));
    }
    const int64_t share = LargestDivisor(total, total / micro_batches);
    return BatchShape{share, total / share};
  }

  if (accumulation != nullptr && total != rows * micro_batches) {
    return absl::InvalidArgumentError(absl::StrCat(
        described, " is not ", DescribeValue(kMicroBatchKey, *micro), " times ",
        DescribeValue(kAccumulationKey, *accumulation), " times ", workers, " worker(s): make it ",
        rows * micro_batches, ", or remove ", kAccumulationKey));
  }
  if (total % rows != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(described, " is not a multiple of ", DescribeValue(kMicroBatchKey, *micro),
                     ": make the batch ", NearestMultiples(total, rows), ", or the micro-batch ",
                     LargestDivisor(total, rows)));
  }
  return BatchShape{rows, total / rows};
}

}  // namespace zerod
