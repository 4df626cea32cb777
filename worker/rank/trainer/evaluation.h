// A built-in model's loss on held-out rows.

#ifndef ZEROD_WORKER_RANK_TRAINER_EVALUATION_H_
#define ZEROD_WORKER_RANK_TRAINER_EVALUATION_H_

#include <cstdint>

#include "data/token_cache.h"
#include "models/lm/causal_lm.h"
#include "zerod/engine.h"

namespace zerod {

struct EvaluationLoss {
  double mean = 0;  // NaN if there is no target.
  int64_t targets = 0;
};

// Collective, and between steps. Runs each row once, without dropout, and leaves no trace in the
// training. The result does not depend on the number of ranks.
EvaluationLoss Evaluate(Engine<CausalLm>& engine, const TokenCache& data);

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_TRAINER_EVALUATION_H_
