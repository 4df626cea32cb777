#ifndef ZEROD_WORKER_RANK_TRAINER_TRAINER_H_
#define ZEROD_WORKER_RANK_TRAINER_TRAINER_H_

#include <optional>
#include <vector>

#include "core/batch_plan.h"
#include "core/config/config.h"
#include "data/token_cache.h"
#include "models/hf/export_model.h"
#include "models/lm/causal_lm.h"
#include "models/spec/lora_layout.h"
#include "models/spec/model_spec.h"
#include "zerod/engine.h"
#include "zerod/job.h"

namespace zerod {

// One rank's part in training a built-in model. Every call is collective.
class Trainer {
 public:
  // Builds and loads the model, already sharded.
  explicit Trainer(Job& job);

  bool done() const { return engine_.steps() >= job_.steps(); }
  // Forward and backward for this rank's micro-batches of the next step.
  void ComputeGradients();
  // Call it before the first step and after each. The first call also makes up for an evaluation
  // that the job's last ranks did not get to.
  void EvaluateIfDue();
  // Hashes the weights; rank 0 also writes them out.
  void WriteResult();

  Engine<CausalLm>& engine() { return engine_; }

 private:
  Engine<CausalLm> MakeEngine() const;

  Job& job_;
  TrainConfig config_;
  ModelSpec spec_;
  std::vector<LoraLayer> adapters_;
  WeightReader stored_;  // The model's files. Null from scratch.
  TokenCache data_;
  std::optional<TokenCache> held_out_;
  BatchPlan plan_;
  Engine<CausalLm> engine_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_TRAINER_TRAINER_H_
