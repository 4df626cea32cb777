#ifndef ZEROD_ENGINE_ZERO_OPTIMIZER_H_
#define ZEROD_ENGINE_ZERO_OPTIMIZER_H_

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <ranges>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_join.h"
#include "core/config/config.h"
#include "core/step_rule.h"
#include "engine/check.h"
#include "engine/zero/bucket.h"
#include "engine/zero/gradient_reducer.h"
#include "storage/checkpoint/header.h"
#include "zerod/engine.h"

namespace zerod {

// Updates the owned range of each trained bucket. As in PyTorch, a parameter that got no gradient
// on any rank is left alone.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // Updates and publishes the buckets, and returns the learning rate. The caller awaits the
  // weights.
  virtual double Step(const StepDecision& decision, const GradientReducer& gradients) = 0;

  // Null if the optimizer is a fused one.
  virtual torch::optim::Optimizer* users() { return nullptr; }

  // The state for a parameter's owned elements, flat. An unknown key is a UsageError.
  FlatArray GetState(const Parameter& parameter, std::string_view key) {
    const Saved state = Save(parameter);
    const auto found = state.slots.find(std::string(key));
    ZEROD_REQUIRE(found != state.slots.end(), "the optimizer has no state '", key, "' for ",
                  parameter.name, ". It has {", absl::StrJoin(std::views::keys(state.slots), ", "),
                  "}",
                  state.slots.empty() ? ": most make theirs in a parameter's first update" : "");
    return found->second;
  }
  virtual void SetState(const Parameter& parameter, std::string_view key, const at::Tensor& value) {
    GetState(parameter, key).CopyFrom(value);
  }

  // All of a parameter's state, with PyTorch's names. The slots are as from GetState().
  struct Saved {
    std::map<std::string, FlatArray> slots;
    std::map<std::string, CheckpointTensor::Scalar> scalars;
  };
  virtual Saved Save(const Parameter& parameter) = 0;
  // Throws if `entry` has the state of another kind of optimizer. One with none starts afresh.
  virtual void RequireLoadable(const Parameter& parameter, const CheckpointTensor& entry) = 0;
  // `read` fills an array with a slot's owned elements.
  using SlotReader = std::function<void(const std::string& slot, const FlatArray& out)>;
  virtual void Load(const Parameter& parameter, const CheckpointTensor& entry,
                    const SlotReader& read) = 0;

 protected:
  // For RequireLoadable(): `entry` has no state, or exactly these slots.
  static void RequireSlots(const CheckpointTensor& entry, const std::set<std::string>& slots) {
    std::set<std::string> stored;
    for (const auto& [slot, type] : entry.slots) {
      if (slot != kValueSlot) stored.insert(slot);
    }
    ZEROD_REQUIRE(
        stored.empty() || stored == slots, "the checkpoint's optimizer kept {",
        absl::StrJoin(stored, ", "), "} for ", entry.name, ", but this one keeps {",
        absl::StrJoin(slots, ", "),
        "}. To take the weights, set LoadOptions::weights_only (in Python, load_module_only)");
  }
};

// A parameter's settings, with the learning rate, for the update that `decision` applies.
using ParameterSettings =
    std::function<OptimizerConfig(const Parameter&, const StepDecision& decision)>;

// Those that a config gives. `groups` is indexed by Parameter::group.
ParameterSettings ScheduledSettings(std::vector<ParameterGroup> groups,
                                    const OptimizerConfig& config, const ScheduleConfig& schedule);

// It asks for the settings at once too, and keeps the state that they need then.
std::unique_ptr<Optimizer> MakeFusedOptimizer(Resources& resources, std::vector<Bucket*> buckets,
                                              ParameterSettings settings);

std::unique_ptr<Optimizer> MakeUserOptimizer(std::vector<Bucket*> buckets,
                                             const std::vector<ParameterGroup>& groups,
                                             const OptimizerFactory& factory,
                                             const ScheduleConfig& schedule);

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_OPTIMIZER_H_
