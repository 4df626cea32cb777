#include "worker/engine/checkpoint_save.h"

#include <ATen/ATen.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <random>
#include <utility>

#include "worker/comm/plain_ops.h"
#include "worker/engine/checkpoint_types.h"
#include "worker/engine/engine_core.h"
#include "worker/host/host.h"

namespace zerod {
namespace {

constexpr int64_t kCopyAlignment = 64;

std::string HostName() {
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  return name;
}

// Not from malloc, so that it goes back to the kernel. Huge pages make the first touch, which is
// most of a save's stall, several times faster. Null if there is no room.
std::shared_ptr<char> MapMemory(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<char*>(memory), [bytes](char* mapped) { munmap(mapped, bytes); }};
}

int64_t CopyBytes(const at::Tensor& tensor) {
  return DivideUp(static_cast<int64_t>(tensor.nbytes()), kCopyAlignment) * kCopyAlignment;
}

}  // namespace

CheckpointSave::CheckpointSave(EngineCore& core, SaveRequest request)
    : world_(core.world()),
      communicator_(world_.communicator()),
      root_(request.root),
      model_files_(std::move(request.model_files)),
      id_{request.options.tag.empty() ? c10::str("step-", core.state().step) : request.options.tag},
      header_{core.state(), core.config_json(), std::move(request.job),
              std::move(request.options.user_state)} {
  const PlainOps plain;
  core.RequireBetweenSteps("saved");
  ThrowIfError(CheckTag(id_.tag));
  if (!core.config().loss_scale.dynamic) header_.job[kStaticScaleKey] = "true";
  Collect(core);
  const int64_t ranks_on_host = AgreeOnAttempt();

  int64_t bytes = 0;
  for (const at::Tensor& source : sources_) bytes += CopyBytes(source);
  if (bytes <= request.options.max_copy_bytes.value_or(SpareMemoryBytes() / 2 / ranks_on_host)) {
    TakeCopy(bytes);
  }
  for (size_t i = 0; i < pieces_.size(); ++i) {
    sources_[i] = sources_[i].cpu();
    pieces_[i].bytes = {static_cast<const char*>(sources_[i].data_ptr()), sources_[i].nbytes()};
  }

  const bool direct = copy_ == nullptr;
  record_ = std::async(std::launch::async, [this, rank = communicator_.rank()] {
    absl::StatusOr<std::string> record = root_.WriteShard(id_, rank, pieces_);
    sources_.clear();
    copy_.reset();
    return record;
  });
  if (direct) record_.wait();
}

CheckpointSave::~CheckpointSave() {
  if (record_.valid() && world_.is_global_zero()) {
    std::cerr << "zerod: the save of " << id_.tag << " was started, but never finished\n";
  }
}

void CheckpointSave::Collect(EngineCore& core) {
  using enum CheckpointTensor::Kind;
  for (const Parameter& parameter : core.model().parameters()) {
    const Bucket& bucket = *parameter.bucket;
    CheckpointTensor& entry = header_.tensors.emplace_back(
        CheckpointTensor{parameter.name, parameter.aliases, parameter.tensor.sizes().vec(),
                         bucket.trained() ? kParameter : kFrozenParameter});
    Optimizer::Saved state;
    if (bucket.trained()) state = core.OptimizerOf(parameter).Save(parameter);
    state.slots[kValueSlot] = Piece(parameter, bucket.values());
    entry.scalars = std::move(state.scalars);
    // At stage 0 every rank has it all, and they still share the writing.
    const Range part = parameter.range.Within(bucket.layout().Shard(communicator_.rank()));
    for (const auto& [slot, owned] : state.slots) {
      Add(entry, slot, part.begin - parameter.range.begin,
          part.empty() ? owned.narrow(0, 0, 0) : Slice(owned, OwnedPart(parameter), part));
    }
  }
  for (const ModelDescription::Buffer& buffer : core.model().buffers()) {
    CheckpointTensor& entry = header_.tensors.emplace_back(
        CheckpointTensor{buffer.name, {}, buffer.tensor.sizes().vec(), kBuffer});
    Add(entry, kValueSlot, 0,
        buffer.tensor.contiguous().view(-1).slice(0, 0, communicator_.rank() == 0 ? INT64_MAX : 0));
  }
}

void CheckpointSave::Add(CheckpointTensor& entry, const std::string& slot, int64_t offset,
                         const at::Tensor& part) {
  entry.slots[slot] = StoredType(part, entry.name);
  if (part.numel() == 0) return;
  pieces_.push_back({entry.name, slot, entry.slots[slot], offset});
  sources_.push_back(part);
}

// Returns the number of ranks on this machine.
int64_t CheckpointSave::AgreeOnAttempt() {
  // Leftovers only take room. If the folder is unusable, the save will say so.
  if (communicator_.rank() == 0) root_.Sweep().IgnoreError();
  const std::string label = "save the checkpoint " + id_.tag;
  id_.attempt = communicator_.GatherStrings(label, std::to_string(std::random_device()()))[0];
  return std::ranges::count(communicator_.GatherStrings(label, HostName()), HostName());
}

void CheckpointSave::TakeCopy(int64_t bytes) {
  copy_ = MapMemory(bytes);
  if (!copy_) return;
  char* next = copy_.get();
  for (at::Tensor& source : sources_) {
    source = at::from_blob(next, source.sizes(), source.scalar_type()).copy_(source);
    next += CopyBytes(source);
  }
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
