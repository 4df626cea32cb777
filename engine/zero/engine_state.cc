#include "engine/zero/engine_state.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <set>

#include "absl/time/clock.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/state_loader.h"
#include "engine/zero/stored_types.h"

namespace zerod {

EngineState::EngineState(World world, std::string config_json, const TrainConfig& config,
                         ShardedModel& model, internal::Scheduler& scheduler, Optimizer* optimizer)
    : world_(std::move(world)),
      config_json_(std::move(config_json)),
      config_(config),
      model_(model),
      scheduler_(scheduler),
      optimizer_(optimizer),
      step_state_(InitialStepState(config)) {}

StateView EngineState::View() const {
  using enum CheckpointTensor::Kind;
  const PlainOps plain;
  StateView view{.header = {step_state_, config_json_}};
  if (!config_.loss_scale.dynamic) view.header.job[kStaticScaleKey] = "true";
  std::vector<CheckpointTensor>& tensors = view.header.tensors;
  const auto add_slot = [&](const std::string& slot, int64_t offset, const FlatArray& part) {
    CheckpointTensor& entry = tensors.back();
    entry.slots[slot] = StoredType(part.dtype(), entry.name);
    if (part.numel() > 0)
      view.ranges.push_back({entry.name, slot, entry.slots[slot], offset, part});
  };

  for (const Parameter& parameter : model_.parameters()) {
    const Bucket& bucket = *parameter.bucket;
    Optimizer::Saved state;
    if (bucket.trained()) state = optimizer_->Save(parameter);
    state.slots[kValueSlot] = Piece(parameter, bucket.values());
    tensors.push_back({parameter.name, parameter.aliases, parameter.shape,
                       bucket.trained() ? kParameter : kFrozenParameter, state.scalars});
    // At stage 0 every rank has it all, and they still share the writing.
    const Range part = parameter.range.Within(bucket.shard());
    for (const auto& [slot, owned] : state.slots) {
      add_slot(slot, part.begin - parameter.range.begin,
               part.empty() ? owned.Narrow(0, 0) : Slice(owned, OwnedPart(parameter), part));
    }
  }
  // A forward may change a buffer, so these are copied now.
  for (const ModelDescription::Buffer& buffer : model_.buffers()) {
    tensors.push_back({buffer.name, {}, buffer.tensor.sizes().vec(), kBuffer});
    const at::Tensor copy = buffer.tensor.clone(at::MemoryFormat::Contiguous).view(-1);
    add_slot(kValueSlot, 0, copy.narrow(0, 0, world_.is_global_zero() ? copy.numel() : 0));
  }
  return view;
}

StateView EngineState::View(SaveRequest request) const {
  StateView view = View();
  if (!request.with_frozen) {
    std::set<std::string> frozen;
    std::erase_if(view.header.tensors, [&](const CheckpointTensor& tensor) {
      return tensor.kind == CheckpointTensor::Kind::kFrozenParameter &&
             frozen.insert(tensor.name).second;
    });
    std::erase_if(view.ranges, [&](const auto& range) { return frozen.contains(range.tensor); });
  }
  if (!request.with_optimizer) {
    for (CheckpointTensor& tensor : view.header.tensors) {
      std::erase_if(tensor.slots, [](const auto& slot) { return slot.first != kValueSlot; });
    }
    std::erase_if(view.ranges, [](const auto& range) { return range.slot != kValueSlot; });
  }
  view.header.job.merge(request.job);
  view.header.user_state = std::move(request.user_state);
  return view;
}

std::unique_ptr<StateSave> EngineState::StartSave(std::unique_ptr<StateSink> sink,
                                                  SaveRequest request) {
  const std::optional<int64_t> max_copy_bytes = request.max_copy_bytes;
  StateView view = View(std::move(request));
  std::promise<void> released;
  released_.push_back(released.get_future());
  return std::make_unique<StateSave>(world_, std::move(view), std::move(sink), copy_room_,
                                     max_copy_bytes, std::move(released));
}

void EngineState::Reclaim() {
  for (Bucket* bucket : model_.trained_buckets()) bucket->FinishGather();
  if (released_.empty()) return;
  const absl::Time start = absl::Now();
  for (const std::future<void>& released : std::exchange(released_, {})) released.wait();
  reclaim_time_ += absl::Now() - start;
}

LoadResult EngineState::Load(const StateSource& source, const LoadOptions& options,
                             bool needs_frozen) {
  const PlainOps plain;
  const CheckpointHeader& header = source.header();
  StateLoader loader(source, model_, options.weights_only ? nullptr : optimizer_);
  LoadResult result = loader.Match(options.strict, needs_frozen);
  result.step = header.step_state.step;
  result.user_state = header.user_state;

  Reclaim();
  scheduler_.Settle();
  // The host is about to write over offloaded weights, which a forward may have yet to gather.
  Streams& streams = *world_.communicator().streams();
  streams.AwaitOnHost(streams.Record(Stream::kCompute));
  loader.Load();
  if (options.weights_only) return result;

  step_state_ = header.step_state;
  // A saved loss scale carries over only from one dynamic scale to another.
  if (!config_.loss_scale.dynamic || header.job.contains(kStaticScaleKey)) {
    const LossScaleState initial = InitialStepState(config_).loss_scale;
    if (step_state_.loss_scale.scale != initial.scale) step_state_.loss_scale = initial;
  }
  return result;
}

void EngineState::ReadParameter(const std::string& name, int64_t offset,
                                const at::Tensor& out) const {
  const PlainOps plain;
  const auto found = std::ranges::find(model_.parameters(), name, &Parameter::name);
  ZEROD_REQUIRE(found != model_.parameters().end(), "the model has no parameter ", name);
  found->bucket->Assemble("", *found, Piece(*found, found->bucket->values()), offset, out);
}

}  // namespace zerod
