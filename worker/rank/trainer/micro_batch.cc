#include "worker/rank/trainer/micro_batch.h"

#include <ATen/ATen.h>

#include <utility>
#include <vector>

namespace zerod {

MicroBatch MakeMicroBatch(const TokenCache& data, std::span<const int64_t> rows) {
  std::vector<int64_t> ids;
  std::vector<int64_t> targets;
  Examples examples;
  for (const int64_t index : rows) {
    const TokenRow row = data.Row(index);
    if (row.ids.empty()) continue;
    ids.insert(ids.end(), row.ids.begin(), row.ids.end());
    targets.insert(targets.end(), row.labels.begin() + 1, row.labels.end());
    targets.push_back(kNoTarget);
    for (size_t i = 0; i < row.starts.size(); ++i) {
      const int64_t end = i + 1 < row.starts.size() ? row.starts[i + 1] : std::ssize(row.ids);
      if (end > row.starts[i]) examples.lengths.push_back(end - row.starts[i]);
    }
  }
  if (ids.empty()) return {at::zeros(1, at::kLong), at::full(1, kNoTarget, at::kLong), {{1}}};
  return {at::tensor(ids), at::tensor(targets), std::move(examples), std::ssize(ids)};
}

}  // namespace zerod
