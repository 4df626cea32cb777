// LAMB (You et al., 2020), as DeepSpeed has it: Adam's direction with the weight decay in it,
// scaled for each tensor by the ratio of the weights' norm to its own. The norms are exact sums, so
// they do not depend on the shards.

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "engine/zero/gradient_reducer.h"
#include "engine/zero/moments.h"

namespace zerod {

void ScaleForLamb(Resources& resources, const GradientReducer& gradients,
                  const std::vector<ParameterUpdate*>& updates) {
  if (updates.empty()) return;
  const at::Device device = updates[0]->parameter->bucket->values().device();
  const at::Tensor squares = at::zeros({std::ssize(updates), 2, kernels::kSquareWords},
                                       at::device(device).dtype(at::kLong));
  Sweep sweep;
  for (int64_t i = 0; i < std::ssize(updates); ++i) {
    const auto& [parameter, config, adam, moments] = *updates[i];
    // On a copy of the weights, this leaves the direction.
    kernels::UpdateRule rule = adam;
    rule.weight_keep = static_cast<float>(config.weight_decay);
    rule.step_size = -1;
    rule.inverse_root_correction = 1;
    moments->AddPass(sweep, OwnedBlocks(*parameter), rule.kind, gradients.sum(*parameter->bucket),
                     Intent::kUpdate, Intent::kRead,
                     [rule, own = squares[i]](Range, kernels::UpdateTensors tensors) {
                       kernels::AddSquares(tensors.master, own[0]);
                       tensors.master = tensors.master.clone();
                       kernels::Update(rule, tensors);
                       kernels::AddSquares(tensors.master, own[1]);
                       tensors.gradient.copy_(tensors.master);
                     });
  }
  sweep.Run();

  const at::Tensor sums = squares.cpu();
  if (resources.zero.stage > 0) resources.communicator.TakeSum("add up LAMB's norms", sums);
  for (int64_t i = 0; i < std::ssize(updates); ++i) {
    const double weights = kernels::ReadSquares(sums[i][0]).Value();
    const double direction = kernels::ReadSquares(sums[i][1]).Value();
    auto& [parameter, config, rule, moments] = *updates[i];
    const double trust =
        weights == 0 || direction == 0
            ? 1
            : std::clamp(std::sqrt(weights / direction), config.min_coeff, config.max_coeff);
    rule = {.kind = kernels::UpdateRule::Kind::kPlainSgd,
            .step_size = static_cast<float>(trust * rule.step_size / rule.inverse_root_correction)};
  }
}

}  // namespace zerod
