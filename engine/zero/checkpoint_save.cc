#include "engine/zero/checkpoint_save.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <iostream>
#include <random>
#include <utility>

#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/checkpoint_types.h"
#include "engine/zero/engine_core.h"
#include "host/environment.h"
#include "host/host.h"

namespace zerod {
namespace {

constexpr int64_t kCopyAlignment = 64;

int64_t CopyBytes(const at::Tensor& tensor) {
  return DivideUp(static_cast<int64_t>(tensor.nbytes()), kCopyAlignment) * kCopyAlignment;
}

// The checkpoint's tensors, and this rank's pieces of them.
struct Contents {
  explicit Contents(EngineCore& core) {
    using enum CheckpointTensor::Kind;
    const int rank = core.world().rank();
    for (const Parameter& parameter : core.model().parameters()) {
      const Bucket& bucket = *parameter.bucket;
      Optimizer::Saved state;
      if (bucket.trained()) state = core.OptimizerOf(parameter).Save(parameter);
      state.slots[kValueSlot] = Piece(parameter, bucket.values());
      tensors.push_back({parameter.name, parameter.aliases, parameter.tensor.sizes().vec(),
                         bucket.trained() ? kParameter : kFrozenParameter, state.scalars});
      // At stage 0 every rank has it all, and they still share the writing.
      const Range part = parameter.range.Within(bucket.layout().Shard(rank));
      for (const auto& [slot, owned] : state.slots) {
        AddSlot(slot, part.begin - parameter.range.begin,
                part.empty() ? owned.narrow(0, 0, 0) : Slice(owned, OwnedPart(parameter), part));
      }
    }
    // A forward may change a buffer, so these are copied now.
    for (const ModelDescription::Buffer& buffer : core.model().buffers()) {
      tensors.push_back({buffer.name, {}, buffer.tensor.sizes().vec(), kBuffer});
      AddSlot(kValueSlot, 0,
              buffer.tensor.clone(at::MemoryFormat::Contiguous)
                  .view(-1)
                  .slice(0, 0, rank == 0 ? INT64_MAX : 0));
    }
  }

  // To the last tensor.
  void AddSlot(const std::string& slot, int64_t offset, const at::Tensor& part) {
    CheckpointTensor& entry = tensors.back();
    entry.slots[slot] = StoredType(part, entry.name);
    if (part.numel() == 0) return;
    pieces.push_back({entry.name, slot, entry.slots[slot], offset});
    sources.push_back(part);
    copy_bytes += CopyBytes(part);
  }

  std::vector<CheckpointTensor> tensors;
  std::vector<ShardPiece> pieces;
  std::vector<at::Tensor> sources;
  int64_t copy_bytes = 0;
};

int64_t MostCopyBytes(int64_t ranks_on_host) { return SpareMemoryBytes() / 2 / ranks_on_host; }

}  // namespace

void CheckpointSave::Anticipate(EngineCore& core) {
  const PlainOps plain;
  const int64_t bytes = Contents(core).copy_bytes;
  if (bytes <= MostCopyBytes(core.world().size())) core.copy_room()->Prepare(bytes);
}

CheckpointSave::CheckpointSave(EngineCore& core, SaveRequest request)
    : world_(core.world()),
      communicator_(world_.communicator()),
      root_(request.root),
      model_files_(std::move(request.model_files)),
      id_{request.options.tag.empty() ? c10::str("step-", core.state().step) : request.options.tag},
      header_{core.state(), core.config_json(), std::move(request.job),
              std::move(request.options.user_state)},
      room_(core.copy_room()) {
  const PlainOps plain;
  core.RequireBetweenSteps("saved");
  ThrowIfError(CheckTag(id_.tag));
  if (!core.config().loss_scale.dynamic) header_.job[kStaticScaleKey] = "true";
  Contents contents(core);
  header_.tensors = std::move(contents.tensors);
  pieces_ = std::move(contents.pieces);
  sources_ = std::move(contents.sources);
  Streams& streams = *communicator_.streams();
  streams.AwaitOnHost(streams.Record(Stream::kCompute));

  const int64_t ranks_on_host = AgreeOnAttempt();
  const int64_t most = request.options.max_copy_bytes.value_or(MostCopyBytes(ranks_on_host));
  char* const room = contents.copy_bytes <= most ? room_->Occupy(contents.copy_bytes) : nullptr;

  std::promise<void> released;
  core.LendState(released.get_future());
  record_ = std::async(std::launch::async, &CheckpointSave::Write, this, room, std::move(released));
  if (room == nullptr) record_.wait();
  if (!request.copy_behind) core.ReclaimState();
}

absl::StatusOr<std::string> CheckpointSave::Write(char* room, std::promise<void> released) {
  const PlainOps plain;
  const c10::OptionalStreamGuard on_copy = communicator_.streams()->Use(Stream::kCopy);
  char* next = room;
  for (size_t i = 0; i < pieces_.size(); ++i) {
    at::Tensor& source = sources_[i];
    if (room == nullptr) {
      source = source.cpu();
    } else {
      source = at::from_blob(next, source.sizes(), source.scalar_type()).copy_(source);
      next += CopyBytes(source);
    }
    pieces_[i].bytes = {static_cast<const char*>(source.data_ptr()), source.nbytes()};
  }
  if (room != nullptr) released.set_value();
  absl::StatusOr<std::string> record = root_.WriteShard(id_, world_.rank(), pieces_);
  sources_.clear();
  if (room == nullptr) {
    released.set_value();
  } else {
    room_->Vacate();
  }
  return record;
}

CheckpointSave::~CheckpointSave() {
  if (record_.valid() && world_.is_global_zero()) {
    std::cerr << "zerod: the save of " << id_.tag << " was started, but never finished\n";
  }
}

// Returns the number of ranks on this machine.
int64_t CheckpointSave::AgreeOnAttempt() {
  // Leftovers only take room. If the folder is unusable, the save will say so.
  if (communicator_.rank() == 0) root_.Sweep().IgnoreError();
  const std::string label = "save the checkpoint " + id_.tag;
  id_.attempt = communicator_.GatherStrings(label, std::to_string(std::random_device()()))[0];
  return std::ranges::count(communicator_.GatherStrings(label, HostName()), HostName());
}

bool CheckpointSave::Written() {
  const PlainOps plain;
  const bool written = record_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return communicator_
      .GatherCopies("ask after the checkpoint " + id_.tag, at::scalar_tensor(written, at::kBool))
      .all()
      .item<bool>();
}

std::filesystem::path CheckpointSave::Publish(const std::function<void()>& last_check) {
  const std::string label = "publish the checkpoint " + id_.tag;
  const absl::StatusOr<std::string> record = record_.get();
  absl::Status status = communicator_.FirstError(label, record.status());
  const std::vector<std::string> records = communicator_.GatherStrings(label, record.value_or(""));
  if (communicator_.rank() == 0 && status.ok()) {
    if (last_check) last_check();
    status = root_.Publish(id_, header_, records, model_files_);
  } else if (communicator_.rank() == 0) {
    root_.Discard(id_).IgnoreError();  // The next save sweeps.
  }
  const std::string failure = communicator_.GatherStrings(label, status.message())[0];
  if (!failure.empty()) {
    throw SaveError(c10::str("cannot save ", (root_.dir() / id_.tag).string(), ": ", failure));
  }
  return root_.dir() / id_.tag;
}

}  // namespace zerod
