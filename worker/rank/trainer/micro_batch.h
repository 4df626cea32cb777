// From the token cache's rows to a built-in model's input.

#ifndef ZEROD_WORKER_RANK_TRAINER_MICRO_BATCH_H_
#define ZEROD_WORKER_RANK_TRAINER_MICRO_BATCH_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

#include "data/token_cache.h"
#include "models/lm/examples.h"

namespace zerod {

// What CausalLm::forward() takes.
struct MicroBatch {
  at::Tensor ids;
  at::Tensor targets;
  Examples examples;
  int64_t tokens = 0;  // Of the data.
};

// With no rows, it is one token that has no target.
MicroBatch MakeMicroBatch(const TokenCache& data, std::span<const int64_t> rows);

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_TRAINER_MICRO_BATCH_H_
