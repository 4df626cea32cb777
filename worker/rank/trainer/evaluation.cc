#include "worker/rank/trainer/evaluation.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/shard_layout.h"
#include "worker/rank/trainer/micro_batch.h"

namespace zerod {

EvaluationLoss Evaluate(Engine<CausalLm>& engine, const TokenCache& data) {
  const at::NoGradGuard no_gradients;
  engine.module().eval();
  const absl::Cleanup resume = [&] { engine.module().train(); };

  const World& world = engine.world();
  const int64_t size = engine.micro_batch_size();
  // Every rank runs as many, since a forward may be collective. The last ones may be empty.
  const int64_t micro_batches = DivideUp(data.rows(), size * world.size()) * world.size();
  const at::Tensor losses = at::zeros(micro_batches, at::device(world.device()).dtype(at::kDouble));
  for (int64_t number = world.rank(); number < micro_batches; number += world.size()) {
    std::vector<int64_t> rows(std::clamp<int64_t>(data.rows() - number * size, 0, size));
    std::iota(rows.begin(), rows.end(), number * size);
    const MicroBatch batch = MakeMicroBatch(data, rows);
    losses[number].copy_(engine.Forward(batch.ids, batch.targets, batch.examples));
  }
  world.AllReduce(losses);

  const at::Tensor on_host = losses.cpu();
  const double* terms = on_host.const_data_ptr<double>();
  int64_t targets = 0;
  for (int64_t row = 0; row < data.rows(); ++row) targets += data.CountTargets(row);
  return {std::accumulate(terms, terms + micro_batches, 0.0) / static_cast<double>(targets),
          targets};
}

}  // namespace zerod
