#include "core/batch_plan.h"

#include <algorithm>
#include <bit>

#include "absl/numeric/int128.h"
#include "core/seed.h"

namespace zerod {
namespace {

// The image of `index` under the permutation of [0, size) that `key` picks. A Feistel network
// permutes the numbers of an even number of bits; following its cycle until it is back in range
// narrows that to `size`. Stored jobs resume by this order, so it must never change.
uint64_t Permute(uint64_t index, uint64_t size, uint64_t key) {
  constexpr uint64_t kRounds = 8;
  // Narrower halves have so few round functions that some orders come up far more than others.
  constexpr int kMinHalfBits = 3;
  const int half_bits =
      std::max(kMinHalfBits, (static_cast<int>(std::bit_width(size - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t low = index & mask;
      const uint64_t mixed = Scramble(key ^ (low * kRounds + round)) & mask;
      index = (low << half_bits) | ((index >> half_bits) ^ mixed);
    }
  } while (index >= size);
  return index;
}

// The part that has the stream's `position`, which becomes a position in that part's own stream.
// Each part in turn takes its share of what the earlier ones have left.
size_t FindPart(const std::vector<DataPart>& parts, int64_t& position) {
  absl::int128 weights = 0;
  for (const DataPart& part : parts) weights += part.weight;
  for (size_t i = 0;; weights -= parts[i++].weight) {
    const auto taken = [&](absl::int128 count) {
      return static_cast<int64_t>((count * parts[i].weight + weights / 2) / weights);
    };
    const int64_t before = taken(position);
    if (taken(position + 1) > before) {
      position = before;
      return i;
    }
    position -= before;
  }
}

}  // namespace

std::vector<int64_t> BatchPlan::Rows(int64_t step, int64_t micro_batch) const {
  std::vector<int64_t> rows;
  if (dataset_rows <= 0) return rows;
  const int64_t begin = ((step - 1) * shape.micro_batches + micro_batch) * shape.rows;
  const int64_t end = row_limit ? std::min(begin + shape.rows, *row_limit) : begin + shape.rows;
  for (int64_t position = begin; position < end; ++position) {
    int64_t own = position;
    const size_t part = parts.empty() ? 0 : FindPart(parts, own);
    const int64_t size = parts.empty() ? dataset_rows : parts[part].rows;
    const uint64_t key = DeriveSeed(seed + part, "row order", {own / size});
    int64_t row = shuffle ? static_cast<int64_t>(Permute(own % size, size, key)) : own % size;
    for (size_t i = 0; i < part; ++i) row += parts[i].rows;
    rows.push_back(row);
  }
  return rows;
}

}  // namespace zerod
