#include "core/batch_plan.h"

#include <algorithm>
#include <bit>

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

}  // namespace

std::vector<int64_t> BatchPlan::Rows(int64_t step, int64_t micro_batch) const {
  std::vector<int64_t> rows;
  if (dataset_rows <= 0) return rows;
  const int64_t begin = ((step - 1) * shape.micro_batches + micro_batch) * shape.rows;
  const int64_t end = row_limit ? std::min(begin + shape.rows, *row_limit) : begin + shape.rows;
  for (int64_t position = begin; position < end; ++position) {
    const int64_t index = position % dataset_rows;
    const uint64_t key = DeriveSeed(seed, "row order", {position / dataset_rows});
    rows.push_back(shuffle ? static_cast<int64_t>(Permute(index, dataset_rows, key)) : index);
  }
  return rows;
}

}  // namespace zerod
