#ifndef ZEROD_ENGINE_ZERO_ENGINE_CORE_H_
#define ZEROD_ENGINE_ZERO_ENGINE_CORE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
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
  struct OptimizerMaker {
    std::function<std::unique_ptr<Optimizer>(Resources&, const std::vector<Bucket*>& trained)> make;
    bool is_fused;
  };

  // `maker` replaces the optimizers of `config` and of `options`.
  EngineCore(const ModelDescription& description, World world, std::string_view config,
             const EngineOptions& options, const OptimizerMaker& maker = {});
  ~EngineCore();

  // For steps of as many micro-batches as the config says. With no `step_targets`, the loss is a
  // mean.
  void Backward(const at::Tensor& loss, std::optional<int64_t> step_targets);
  std::optional<StepResult> Step();

  // For a caller that says where a step ends. Gradients need not go to their owners until a
  // micro-step that `is_last`, but more may follow that one. The step's gradient is the sum, over
  // all ranks, of those of each `loss / divisor`.
  void RunMicroStep(const at::Tensor& loss, double divisor, bool is_last, bool retain_graph);
  // The same around a backward that somebody else runs, whose gradients are multiplied by `factor`.
  // Here the `loss` is only reported, and may be undefined.
  void BeginMicroStep(bool is_last, double factor);
  void EndMicroStep(const at::Tensor& loss, double divisor);
  bool in_micro_step() const { return reducer_ && reducer_->in_micro_step(); }
  int64_t micro_steps() const { return step_.micro_steps; }
  // Makes up for a last micro-step that did not say so.
  void CompleteGradients();
  void DropGradients();
  // `own_lr` is the learning rate to report, if the optimizer does not take the decision's.
  StepResult EndStep(std::optional<double> own_lr);

  void CountTokens(int64_t tokens) { step_.tokens += tokens; }

  const World& world() const { return world_; }
  const TrainConfig& config() const { return config_; }
  bool has_coordinator() const { return coordinator_ != nullptr; }
  // For an engine that was made without one.
  void AdoptCoordinator(std::shared_ptr<StepAuthority> coordinator);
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
  // Throws if a parameter was written to behind the engine's back, and that cannot be adopted.
  void RequireUntouchedWeights();
  // Collective. The unsharded weights that `root` has in the parameter's tensor become its value.
  // Its bucket's Republish() must follow.
  void ShareWeights(const Parameter& parameter, int root);
  // `verb` is "saved" or "loaded".
  void RequireBetweenSteps(std::string_view verb);
  // These throw unless the parameter is trained, and the first unless the step's micro-steps are
  // done.
  const FlatArray& GradientSum(const Parameter& parameter) const;
  Optimizer& OptimizerOf(const Parameter& parameter) const;
  // Whether this rank has set the parameter's gradient to something that is not finite.
  void MarkPoisoned(const Parameter& parameter, bool poisoned);

 private:
  // What lasts for one step.
  struct StepProgress {
    struct Loss {
      at::Tensor value;
      double divisor;
    };

    int64_t micro_steps = 0;
    bool complete = false;     // The latest micro-step was a last one.
    int64_t forwards[2] = {};  // In this micro-step, without and with gradients.
    std::optional<int64_t> targets;
    std::vector<Loss> losses;  // Of this rank's micro-batches.
    int64_t tokens = 0;
    at::Tensor amax;  // All trackers' together, if there are any.
    std::set<std::string> poisoned;
  };

  // All that the host needs of a step, in its own memory.
  struct Readings {
    std::vector<at::Tensor> losses;
    at::Tensor amax;
    GradientReducer::Findings findings;
  };

  Timeline& timeline() { return resources_.communicator.timeline(); }
  void RequireTrainable() const;
  int BusyRanks() const;
  uint64_t NextSeed();
  void CollectAmax(bool counts);
  void EndTrackersStep(const at::Tensor& amax, const StepDecision& decision);
  Readings ReadDevice();
  void ShareUseAndAmax(const at::Tensor& amax);
  StepReport MakeReport(const Readings& readings) const;
  StepDecision Decide(const StepReport& report);

  World world_;
  TrainConfig config_;
  Resources resources_;
  ShardedModel model_;
  std::vector<MaximaTracker*> trackers_;
  std::vector<int64_t> amax_lengths_;
  bool adopts_writes_;
  bool overlaps_gather_;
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
