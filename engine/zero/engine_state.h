// What an engine keeps from one step to the next: the weights, the buffers, the optimizer's state
// and the counters. Only this class knows where each range of them lies.

#ifndef ZEROD_ENGINE_ZERO_ENGINE_STATE_H_
#define ZEROD_ENGINE_ZERO_ENGINE_STATE_H_

#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "engine/state/state_save.h"
#include "engine/zero/optimizer.h"
#include "engine/zero/scheduler.h"
#include "engine/zero/sharded_model.h"
#include "zerod/checkpoint.h"

namespace zerod {

struct SaveRequest {
  std::map<std::string, std::string> job;  // For the header, like the next.
  std::string user_state;
  std::optional<int64_t> max_copy_bytes;  // As in SaveOptions.
  bool with_frozen = true;                // Parameters that are not trained.
  bool with_optimizer = true;
};

// Use it between steps. Every call that moves tensors is collective.
class EngineState {
 public:
  // `optimizer` is null in a frozen engine.
  EngineState(World world, std::string config_json, const TrainConfig& config, ShardedModel& model,
              internal::Scheduler& scheduler, Optimizer* optimizer);

  const World& world() const { return world_; }
  const TrainConfig& config() const { return config_; }
  const std::string& config_json() const { return config_json_; }
  const StepState& step_state() const { return step_state_; }
  void set_step_state(const StepState& state) { step_state_ = state; }

  StateView View() const;
  StateView View(SaveRequest request) const;
  // The save may still be copying the state when this returns. Whatever changes the state calls
  // Reclaim() first, which waits for that, and for weights that are still being sent.
  std::unique_ptr<StateSave> StartSave(std::unique_ptr<StateSink> sink, SaveRequest request);
  void Reclaim();
  // The time that Reclaim() has waited since the last call.
  absl::Duration TakeReclaimTime() { return std::exchange(reclaim_time_, {}); }
  // Readies the memory for a first save that is coming soon.
  void AnticipateSave() { StateSave::Anticipate(world_, View(), *copy_room_); }

  // Changes nothing, and throws, if `source` does not fit. LoadOptions::tag plays no part.
  // Unless `needs_frozen`, frozen parameters that it lacks keep their values.
  LoadResult Load(const StateSource& source, const LoadOptions& options, bool needs_frozen = true);

  // Fills `out` with a parameter's elements from `offset` on, from their owners.
  void ReadParameter(const std::string& name, int64_t offset, const at::Tensor& out) const;

 private:
  World world_;
  std::string config_json_;
  const TrainConfig& config_;
  ShardedModel& model_;
  internal::Scheduler& scheduler_;
  Optimizer* optimizer_;
  StepState step_state_;
  std::shared_ptr<CopyRoom> copy_room_ = std::make_shared<CopyRoom>();
  std::vector<std::future<void>> released_;  // One for each save that is under way.
  absl::Duration reclaim_time_;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_ENGINE_STATE_H_
