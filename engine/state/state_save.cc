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

int64_t WidthOf(const FlatArray& data) {
  return static_cast<int64_t>(at::elementSize(data.dtype()));
}

int64_t CopyBytes(const FlatArray& data) {
  constexpr int64_t kAlignment = 64;
  return DivideUp(data.numel() * WidthOf(data), kAlignment) * kAlignment;
}

// What is on disk is there to stay out of memory.
int64_t MostCopyBytes(const StateView& view, int64_t ranks_on_host) {
  const bool on_disk =
      std::ranges::any_of(view.ranges, &FlatArray::on_disk, &StateView::Range::data);
  return on_disk ? 0 : SpareMemoryBytes() / 2 / ranks_on_host;
}

ShardPiece PieceOf(const StateView::Range& range) {
  const FlatArray& data = range.data;
  const int64_t width = WidthOf(data);
  ShardPiece piece{range.tensor, range.slot, range.dtype, range.offset};
  if (data.in_memory() && data.device().is_cpu()) {
    piece.bytes = {static_cast<const char*>(data.memory().data_ptr()), data.memory().nbytes()};
    return piece;
  }
  piece.streamed_bytes = data.numel() * width;
  piece.read = [data, width](int64_t first_byte, std::span<char> out) {
    const int64_t first = first_byte / width;
    const int64_t count = std::ssize(out) / width;
    try {
      data.Narrow(first, data.numel() - first).Prefetch();
      FlatArray(at::from_blob(out.data(), {count}, data.dtype()))
          .CopyFrom(data.Narrow(first, count));
      return absl::OkStatus();
    } catch (const Error& error) {
      return absl::InternalError(error.what());
    }
  };
  return piece;
}

}  // namespace

int64_t StateSave::CountBytes(const StateView& view) {
  int64_t bytes = 0;
  for (const StateView::Range& range : view.ranges) bytes += CopyBytes(range.data);
  return bytes;
}

void StateSave::Anticipate(const World& world, const StateView& view, CopyRoom& room) {
  if (CountBytes(view) <= MostCopyBytes(view, world.size())) room.Prepare(CountBytes(view));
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
  sink_->Open(communicator_, view_.header);
  if (sink_->is_memory()) {
    record_ = std::async(std::launch::async, &StateSave::Write, this, nullptr, std::move(released));
    return;
  }

  const int64_t ranks_on_host = std::ranges::count(
      communicator_.GatherStrings("save " + sink_->name(), HostName()), HostName());
  const int64_t bytes = CountBytes(view_);
  char* const copy = bytes <= max_copy_bytes.value_or(MostCopyBytes(view_, ranks_on_host))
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
  for (StateView::Range& range : view_.ranges) {
    if (room != nullptr) {
      const FlatArray copy = at::from_blob(next, {range.data.numel()}, range.data.dtype());
      copy.CopyFrom(std::exchange(range.data, copy));
      next += CopyBytes(copy);
    }
    pieces.push_back(PieceOf(range));
  }
  if (room != nullptr) released.set_value();
  absl::StatusOr<std::string> record = sink_->Write(world_.rank(), pieces);
  pieces.clear();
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
