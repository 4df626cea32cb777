// The memory that one worker needs, by formula.

#ifndef ZEROD_CORE_MEMORY_ESTIMATE_H_
#define ZEROD_CORE_MEMORY_ESTIMATE_H_

#include <cstdint>

#include "core/config.h"
#include "core/model_spec.h"

namespace zerod {

// In bytes, wherever offload puts them. Padding, and the units that are in use, come on top.
struct StateBytes {
  int64_t weights = 0;    // In the working precision. Sharded at stage 3.
  int64_t gradients = 0;  // fp32. Sharded from stage 2.
  // fp32 moments, and the master weights unless `weights` are fp32 already. Sharded from stage 1.
  int64_t optimizer = 0;

  int64_t total() const { return weights + gradients + optimizer; }
};

// A config with no optimizer is a frozen model: it has weights only.
StateBytes EstimateState(int64_t parameters, const TrainConfig& config, int workers);

// Roughly the bytes that the forward pass of one row of `tokens` tokens keeps for its backward.
int64_t EstimateRowActivations(const ModelSpec& model, Precision precision, bool recompute,
                               int64_t tokens);

}  // namespace zerod

#endif  // ZEROD_CORE_MEMORY_ESTIMATE_H_
