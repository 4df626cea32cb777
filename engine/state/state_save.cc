#include "engine/state/state_save.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "core/shard_layout.h"
#include "engine/torch_compat/plain_ops.h"
#include "host/environment.h"
#include "host/host.h"
#include "zerod/error.h"

namespace zerod {
namespace {

int64_t CopyBytes(const at::Tensor& tensor) {
  constexpr int64_t kAlignment = 64;
  return DivideUp(static_cast<int64_t>(tensor.nbytes()), kAlignment) * kAlignment;
}

int64_t CopyBytes(const StateView& view) {
  int64_t bytes = 0;
  for (const StateView::Range& range : view.ranges) bytes += CopyBytes(range.data);
  return bytes;
}

int64_t MostCopyBytes(int64_t ranks_on_host) { return SpareMemoryBytes() / 2 / ranks_on_host; }

}  // namespace

void StateSave::Anticipate(const World& world, const StateView& view, CopyRoom& room) {
  if (CopyBytes(view) <= MostCopyBytes(world.size())) room.Prepare(CopyBytes(view));
}

StateSave::StateSave(World world, StateView view, std::unique_ptr<StateSink> sink,
                     std::shared_ptr<CopyRoom> room, std::optional<int64_t> max_copy_bytes,
                     std::promise<void> released)
    : world_(std::move(world)),
      communicator_(world_.communicator()),
      view_(std::move(view)),
      sink_(std::move(sink)),
      room_(std::move(room)) {
  const PlainOps plain;
  Streams& streams = *communicator_.streams();
  streams.AwaitOnHost(streams.Record(Stream::kCompute));
  sink_->Open(communicator_);

  const int64_t ranks_on_host = std::ranges::count(
      communicator_.GatherStrings("save " + sink_->name(), HostName()), HostName());
  const int64_t bytes = CopyBytes(view_);
  char* const copy = bytes <= max_copy_bytes.value_or(MostCopyBytes(ranks_on_host))
                         ? room_->Occupy(bytes)
                         : nullptr;
  record_ = std::async(std::launch::async, &StateSave::Write, this, copy, std::move(released));
  if (copy == nullptr) record_.wait();
}

absl::StatusOr<std::string> StateSave::Write(char* room, std::promise<void> released) {
  const PlainOps plain;
  const c10::OptionalStreamGuard on_copy = communicator_.streams()->Use(Stream::kCopy);
  std::vector<ShardPiece> pieces;
  char* next = room;
  for (auto& [tensor, slot, dtype, offset, data] : view_.ranges) {
    if (room == nullptr) {
      data = data.cpu();
    } else {
      data = at::from_blob(next, data.sizes(), data.scalar_type()).copy_(data);
      next += CopyBytes(data);
    }
    pieces.push_back(
        {tensor, slot, dtype, offset, {static_cast<const char*>(data.data_ptr()), data.nbytes()}});
  }
  if (room != nullptr) released.set_value();
  absl::StatusOr<std::string> record = sink_->Write(world_.rank(), pieces);
  view_.ranges.clear();
  if (room == nullptr) {
    released.set_value();
  } else {
    room_->Vacate();
  }
  return record;
}

StateSave::~StateSave() {
  if (record_.valid() && world_.is_global_zero()) {
    std::cerr << "zerod: the save of " << sink_->name() << " was started, but never finished\n";
  }
}

bool StateSave::Written() {
  const PlainOps plain;
  const bool written = record_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return communicator_
      .GatherCopies("ask after " + sink_->name(), at::scalar_tensor(written, at::kBool))
      .all()
      .item<bool>();
}

std::string StateSave::Commit(const std::function<void()>& last_check) {
  const std::string label = "publish " + sink_->name();
  const absl::StatusOr<std::string> record = record_.get();
  absl::Status status = communicator_.FirstError(label, record.status());
  const std::vector<std::string> records = communicator_.GatherStrings(label, record.value_or(""));
  if (communicator_.rank() == 0 && status.ok()) {
    if (last_check) last_check();
    status = sink_->Commit(view_.header, records);
  } else if (communicator_.rank() == 0) {
    sink_->Discard();
  }
  const std::string failure = communicator_.GatherStrings(label, status.message())[0];
  if (!failure.empty()) throw SaveError(c10::str("cannot save ", sink_->location(), ": ", failure));
  return sink_->location();
}

}  // namespace zerod
