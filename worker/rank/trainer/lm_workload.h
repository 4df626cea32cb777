#ifndef ZEROD_WORKER_RANK_TRAINER_LM_WORKLOAD_H_
#define ZEROD_WORKER_RANK_TRAINER_LM_WORKLOAD_H_

#include <span>
#include <string>

#include "models/hf/export_adapter.h"
#include "models/lm/causal_lm.h"
#include "models/spec/model_spec.h"
#include "worker/rank/trainer/token_workload.h"
#include "zerod/engine.h"

namespace zerod {

// A built-in model.
class LmWorkload : public TokenWorkload {
 public:
  // Collective. Builds and loads the model, already sharded.
  explicit LmWorkload(Job& job);

  Engine<CausalLm>& engine() override { return engine_; }
  CausalLm& module() override { return engine_.module(); }
  Loss Forward(Split split, std::span<const int64_t> rows, uint64_t seed) override;
  absl::StatusOr<std::string> Export(bool writes, const WeightReader& trained) override;

 private:
  std::shared_ptr<CausalLm> MakeModel() const;
  Initializer MakeInitializer() const;
  Engine<CausalLm> MakeEngine() const;

  ModelSpec stored_;  // As the config has it.
  ModelSpec spec_;
  Adapter adapter_;
  WeightReader base_;  // The model's files, which a resumed job may lack. Null from scratch.
  Engine<CausalLm> engine_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_TRAINER_LM_WORKLOAD_H_
