#ifndef ZEROD_ENGINE_ZERO_ENGINE_CORE_H_
#define ZEROD_ENGINE_ZERO_ENGINE_CORE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/config/config.h"
#include "core/step_rule.h"
#include "engine/zero/engine_state.h"
#include "engine/zero/gradient_reducer.h"
#include "engine/zero/model_description.h"
#include "engine/zero/optimizer.h"
#include "engine/zero/scheduler.h"
#include "engine/zero/sharded_model.h"
#include "zerod/engine.h"

namespace zerod {

// The course of a step: its micro-steps, its report, its update. It knows tensors and units, but no
// modules. zerod/engine.h documents the calls.
class EngineCore {
 public:
  EngineCore(const ModelDescription& description, World world, std::string_view config,
             const EngineOptions& options);
  ~EngineCore();

  // With no `step_targets`, the loss is a mean.
  void Backward(const at::Tensor& loss, std::optional<int64_t> step_targets);
  std::optional<StepResult> Step();
  void CountTokens(int64_t tokens) { step_.tokens += tokens; }

  const World& world() const { return world_; }
  const TrainConfig& config() const { return config_; }
  bool has_coordinator() const { return coordinator_ != nullptr; }
  EngineState& state() { return *state_; }
  const StepState& step_state() const { return state_->step_state(); }
  Resources& resources() { return resources_; }
  Optimizer* optimizer() const { return optimizer_.get(); }
  ShardedModel& model() { return model_; }
  const std::shared_ptr<internal::Scheduler>& scheduler() const { return scheduler_; }
  int64_t micro_steps_per_step() const {
    return DivideUp(config_.batch.micro_batches, world_.size());
  }
  std::optional<int64_t> micro_batch() const;

  // For a user's writes. It also refuses those of a set-up that runs again after a recovery.
  void BeginWrite();
  // `verb` is "saved" or "loaded".
  void RequireBetweenSteps(std::string_view verb);
  // These throw unless the parameter is trained, and the first unless the step's micro-steps are
  // done.
  const at::Tensor& GradientSum(const Parameter& parameter) const;
  Optimizer& OptimizerOf(const Parameter& parameter) const;
  // Whether this rank has set the parameter's gradient to something that is not finite.
  void MarkPoisoned(const Parameter& parameter, bool poisoned);

 private:
  // What lasts for one step.
  struct StepProgress {
    int64_t micro_steps = 0;
    int64_t forwards[2] = {};  // In this micro-step, without and with gradients.
    std::optional<int64_t> targets;
    std::vector<std::pair<int64_t, at::Tensor>> losses;  // By micro-batch, not yet divided.
    int64_t tokens = 0;
    std::vector<at::Tensor> amax;  // By tracker.
    std::set<std::string> poisoned;
  };

  // All that the host needs of a step, in its own memory.
  struct Readings {
    std::vector<at::Tensor> losses;
    at::Tensor amax;  // All trackers' together, if there are any.
    GradientReducer::Findings findings;
  };

  Timeline& timeline() { return resources_.communicator.timeline(); }
  void RequireBackwardAllowed(const at::Tensor& loss, std::optional<int64_t> step_targets);
  void RequireUntouchedWeights();
  double LossDivisor() const;
  uint64_t NextSeed();
  void CollectAmax(bool counts);
  Readings ReadDevice();
  void ShareUseAndAmax(const at::Tensor& amax);
  StepReport MakeReport(const Readings& readings) const;
  StepDecision Decide(const StepReport& report);

  World world_;
  TrainConfig config_;
  Resources resources_;
  ShardedModel model_;
  std::vector<MaximaTracker*> trackers_;
  std::shared_ptr<internal::Scheduler> scheduler_;
  std::shared_ptr<GradientReducer> reducer_;
  std::unique_ptr<Optimizer> optimizer_;  // Null in a frozen engine.
  std::shared_ptr<StepAuthority> coordinator_;
  std::optional<EngineState> state_;  // There once the constructor has made its parts.

  StepProgress step_;
  bool just_resumed_ = false;  // From a coordinator's checkpoint, with no Backward() since.
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_ENGINE_CORE_H_
