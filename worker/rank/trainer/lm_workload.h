#ifndef ZEROD_WORKER_RANK_TRAINER_LM_WORKLOAD_H_
#define ZEROD_WORKER_RANK_TRAINER_LM_WORKLOAD_H_

#include <optional>
#include <vector>

#include "core/config/config.h"
#include "core/job_spec.h"
#include "data/token_cache.h"
#include "models/hf/export_model.h"
#include "models/lm/causal_lm.h"
#include "models/spec/lora_layout.h"
#include "models/spec/model_spec.h"
#include "worker/rank/job/workload.h"
#include "zerod/engine.h"
#include "zerod/job.h"

namespace zerod {

// A built-in model, with data from a token cache.
class LmWorkload : public Workload {
 public:
  // Collective. Builds and loads the model, already sharded.
  explicit LmWorkload(Job& job);

  Engine<CausalLm>& engine() override { return engine_; }
  CausalLm& module() override { return engine_.module(); }
  int64_t CountRows(Split split) const override;
  int64_t CountTargets(Split split, int64_t row) const override {
    return DataOf(split).CountTargets(row);
  }
  Loss Forward(Split split, std::span<const int64_t> rows, uint64_t seed) override;
  absl::StatusOr<std::string> Export(bool writes, const ParameterReader& gather) override;

 private:
  Engine<CausalLm> MakeEngine() const;
  void RequireSameWeights() const;
  const TokenCache& DataOf(Split split) const {
    return split == Split::kTrain ? data_ : *held_out_;
  }

  Job& job_;
  const BuiltInSpec& inputs_;
  TrainConfig config_;
  ModelSpec spec_;
  std::vector<LoraLayer> adapters_;
  WeightReader stored_;  // The model's files, which a resumed job may lack. Null from scratch.
  TokenCache data_;
  std::optional<TokenCache> held_out_;
  Engine<CausalLm> engine_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_TRAINER_LM_WORKLOAD_H_
