#include "core/memory_estimate.h"

#include <algorithm>

namespace zerod {
namespace {

constexpr int64_t kFp32Bytes = 4;

int64_t ElementBytes(Precision precision) { return precision == Precision::kFp32 ? kFp32Bytes : 2; }

int64_t Moments(const OptimizerConfig& optimizer) {
  if (optimizer.kind != OptimizerConfig::Kind::kSgd) return 2;
  return optimizer.momentum > 0 ? 1 : 0;
}

}  // namespace

StateBytes EstimateState(int64_t parameters, const TrainConfig& config, int workers) {
  const auto held = [&](int sharded_from_stage) {
    return config.zero.stage >= sharded_from_stage ? (parameters + workers - 1) / workers
                                                   : parameters;
  };
  StateBytes bytes{.weights = held(3) * ElementBytes(config.precision)};
  if (!config.optimizer) return bytes;
  const bool own_master = config.precision != Precision::kFp32 || config.zero.offload_optimizer;
  bytes.gradients = held(2) * kFp32Bytes;
  bytes.optimizer = held(1) * kFp32Bytes * (Moments(*config.optimizer) + (own_master ? 1 : 0));
  return bytes;
}

int64_t EstimateRowActivations(const ModelSpec& model, Precision precision, bool recompute,
                               int64_t tokens) {
  // A block keeps about ten tensors of the hidden width, and two of the MLP's (four with a gate).
  const int64_t wide_tensors = model.family == ModelSpec::Family::kLlama ? 4 : 2;
  const int64_t element = ElementBytes(precision);
  int64_t block = element * (10 * model.hidden + wide_tensors * model.intermediate);
  // With dropout, attention may keep its probabilities, their mask and their product.
  if (model.attention_dropout > 0) block += 3 * kFp32Bytes * model.heads * tokens;
  const double per_token = recompute
                               ? static_cast<double>(block + model.layers * element * model.hidden)
                               : static_cast<double>(block) * static_cast<double>(model.layers);
  return static_cast<int64_t>(std::min(per_token * static_cast<double>(tokens), 0x1p62));
}

}  // namespace zerod
