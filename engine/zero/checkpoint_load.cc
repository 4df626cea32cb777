#include "engine/zero/checkpoint_load.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/checkpoint_types.h"
#include "engine/zero/engine_core.h"
#include "storage/checkpoint/checkpoint_root.h"

namespace zerod {
namespace {

// Rank 0's list, newest first.
std::vector<std::string> CandidateTags(Communicator& communicator, const CheckpointRoot& root) {
  absl::StatusOr<std::vector<CheckpointRoot::Entry>> entries = std::vector<CheckpointRoot::Entry>();
  if (communicator.rank() == 0) entries = root.Candidates();
  ThrowIfError(communicator.FirstError("list checkpoints", entries.status()));
  std::string tags;
  for (const CheckpointRoot::Entry& entry : *entries) tags += entry.tag + "/";
  return absl::StrSplit(communicator.GatherStrings("list checkpoints", tags)[0], '/',
                        absl::SkipEmpty());
}

// The ranks check a share each, so nothing is overwritten until all of it is known to be good.
Checkpoint OpenGood(Communicator& communicator, const CheckpointRoot& root,
                    const LoadOptions& options, LoadResult& result) {
  for (const std::string& tag :
       options.tag.empty() ? CandidateTags(communicator, root) : std::vector{options.tag}) {
    absl::StatusOr<Checkpoint> checkpoint = root.Open(tag);
    const absl::Status status = communicator.FirstError(
        "load the checkpoint " + tag,
        checkpoint.ok() ? checkpoint->Verify(communicator.rank(), communicator.size())
                        : checkpoint.status());
    if (status.ok()) {
      result.tag = tag;
      return *std::move(checkpoint);
    }
    if (absl::IsNotFound(status)) throw NoCheckpointError(std::string(status.message()));
    if (!absl::IsDataLoss(status)) ThrowIfError(status);
    result.damaged.emplace_back(status.message());
  }
  if (result.damaged.empty()) throw NoCheckpointError(root.dir().string() + " has no checkpoint");
  throw DamagedCheckpointError(absl::StrJoin(result.damaged, "\n"));
}

class Loader {
 public:
  Loader(EngineCore& core, Checkpoint checkpoint, const LoadOptions& options)
      : core_(core), checkpoint_(std::move(checkpoint)), options_(options) {}

  // Pairs the module's tensors with the checkpoint's, and throws if they do not fit.
  void Match(LoadResult& result) {
    for (const Parameter& parameter : core_.model().parameters()) {
      const CheckpointTensor* entry =
          Find(parameter.name, parameter.aliases, parameter.tensor, result);
      if (entry == nullptr) continue;
      parameters_.emplace_back(&parameter, entry);
      if (LoadsState(parameter)) core_.OptimizerOf(parameter).RequireLoadable(parameter, *entry);
    }
    for (const ModelDescription::Buffer& buffer : core_.model().buffers()) {
      const CheckpointTensor* entry = Find(buffer.name, {}, buffer.tensor, result);
      if (entry != nullptr) buffers_.emplace_back(buffer.tensor, entry);
    }
    for (const CheckpointTensor& entry : checkpoint_.header().tensors) {
      if (!found_.contains(&entry)) result.unexpected.push_back(entry.name);
    }
    ZEROD_REQUIRE(!options_.strict || (result.missing.empty() && result.unexpected.empty()),
                  checkpoint_.dir().string(),
                  " does not fit the module. Only in the module: ", Some(result.missing),
                  ". Only in the checkpoint: ", Some(result.unexpected),
                  ". To load the rest, set LoadOptions::strict to false");
  }

  void Load() {
    core_.scheduler()->Settle();
    // The host is about to write over offloaded weights, which a forward may have yet to gather.
    Streams& streams = core_.resources().streams;
    streams.AwaitOnHost(streams.Record(Stream::kCompute));
    for (const auto& [parameter, entry] : parameters_) {
      const Range part = OwnedPart(*parameter);
      const auto read = [&](const std::string& slot, const at::Tensor& out) {
        Read(*entry, slot, part.begin - parameter->range.begin, out);
      };
      if (LoadsState(*parameter)) core_.OptimizerOf(*parameter).Load(*parameter, *entry, read);
      read(kValueSlot, Piece(*parameter, parameter->bucket->values()));
    }
    for (Bucket& bucket : core_.model().buckets()) bucket.Republish();
    for (const auto& [tensor, entry] : buffers_) {
      const at::Tensor value = at::empty(tensor.sizes(), tensor.scalar_type());
      Read(*entry, kValueSlot, 0, value);
      tensor.copy_(value);
    }
    if (!options_.weights_only) core_.set_state(SavedState());
  }

 private:
  static std::string Some(const std::vector<std::string>& names) {
    constexpr size_t kShown = 5;
    if (names.size() <= kShown) return names.empty() ? "nothing" : absl::StrJoin(names, ", ");
    return c10::str(absl::StrJoin(names.begin(), names.begin() + kShown, ", "), " and ",
                    names.size() - kShown, " more");
  }

  bool LoadsState(const Parameter& parameter) const {
    return parameter.bucket->trained() && !options_.weights_only;
  }

  const CheckpointTensor* Find(const std::string& name, const std::vector<std::string>& aliases,
                               const at::Tensor& tensor, LoadResult& result) {
    const CheckpointTensor* entry = checkpoint_.Find(name);
    for (const std::string& alias : aliases) {
      if (entry == nullptr) entry = checkpoint_.Find(alias);
    }
    if (entry == nullptr) {
      result.missing.push_back(name);
      return nullptr;
    }
    ZEROD_REQUIRE(tensor.sizes() == entry->shape, name, " has shape ", tensor.sizes(),
                  " in the module, but ", at::IntArrayRef(entry->shape), " in ",
                  checkpoint_.dir().string());
    found_.insert(entry);
    return entry;
  }

  void Read(const CheckpointTensor& entry, const std::string& slot, int64_t offset,
            const at::Tensor& out) const {
    if (out.numel() == 0) return;
    const at::ScalarType type = LoadedType(entry.slots.at(slot), entry.name);
    const bool direct = out.is_cpu() && out.scalar_type() == type;
    const at::Tensor stored = direct ? out : at::empty(out.sizes(), type);
    ThrowIfError(checkpoint_.Read(entry.name, slot, offset,
                                  {static_cast<char*>(stored.data_ptr()), stored.nbytes()}));
    if (!direct) out.copy_(stored);
  }

  // A saved loss scale carries over only from one dynamic scale to another.
  StepState SavedState() const {
    StepState state = checkpoint_.header().step_state;
    if (!core_.config().loss_scale.dynamic || checkpoint_.header().job.contains(kStaticScaleKey)) {
      const LossScaleState initial = InitialStepState(core_.config()).loss_scale;
      if (state.loss_scale.scale != initial.scale) state.loss_scale = initial;
    }
    return state;
  }

  EngineCore& core_;
  Checkpoint checkpoint_;
  const LoadOptions& options_;
  std::set<const CheckpointTensor*> found_;
  std::vector<std::pair<const Parameter*, const CheckpointTensor*>> parameters_;
  std::vector<std::pair<at::Tensor, const CheckpointTensor*>> buffers_;
};

}  // namespace

LoadResult LoadCheckpoint(EngineCore& core, const std::filesystem::path& root,
                          const LoadOptions& options) {
  const PlainOps plain;
  core.RequireBetweenSteps("loaded");
  LoadResult result;
  const Checkpoint checkpoint =
      OpenGood(core.resources().communicator, CheckpointRoot(root), options, result);
  result.step = checkpoint.header().step_state.step;
  result.user_state = checkpoint.header().user_state;
  Loader loader(core, checkpoint, options);
  loader.Match(result);
  loader.Load();
  return result;
}

}  // namespace zerod
