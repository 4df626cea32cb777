#include "worker/rank/micro_batch.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace zerod {

MicroBatch MakeMicroBatch(const TokenCache& data, std::span<const int64_t> rows) {
  int64_t length = 1;
  for (const int64_t row : rows) length = std::max<int64_t>(length, std::ssize(data.Row(row).ids));
  const int64_t height = std::max<int64_t>(1, std::ssize(rows));
  MicroBatch batch{at::zeros({height, length}, at::kLong),
                   at::full({height, length}, kNoTarget, at::kLong)};
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const TokenRow row = data.Row(rows[i]);
    if (row.ids.empty()) continue;
    std::ranges::copy(row.ids, batch.ids.data_ptr<int64_t>() + i * length);
    std::ranges::copy(row.labels.subspan(1), batch.targets.data_ptr<int64_t>() + i * length);
    batch.tokens += std::ssize(row.ids);
  }
  return batch;
}

int64_t CountStepTargets(const TokenCache& data, const BatchPlan& plan, int64_t step) {
  int64_t targets = 0;
  for (int64_t number = 0; number < plan.shape.micro_batches; ++number) {
    for (const int64_t row : plan.Rows(step, number)) targets += data.CountTargets(row);
  }
  return targets;
}

}  // namespace zerod
