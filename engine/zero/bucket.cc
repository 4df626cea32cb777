#include "engine/zero/bucket.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "core/shape.h"
#include "engine/kernels/kernels.h"
#include "engine/state/packed_arrays.h"
#include "engine/torch_compat/autograd.h"
#include "engine/torch_compat/hidden_parameter.h"
#include "engine/torch_compat/plain_ops.h"

namespace zerod {

Bucket::Bucket(Resources& resources, std::string name, std::vector<Parameter*> parameters,
               BucketKind kind)
    : resources_(resources),
      name_(std::move(name)),
      parameters_(std::move(parameters)),
      kind_(kind),
      layout_(resources.communicator.size()) {
  for (Parameter* parameter : parameters_) {
    parameter->bucket = this;
    parameter->range = layout_.Append(ElementsOfShape(parameter->shape));
  }
}

Bucket::~Bucket() {
  if (transient() && pinned()) SetVisible(false);
}

Range Bucket::shard() const {
  return layout_.Shard(resources_.mesh.ShardOf(resources_.communicator.rank()));
}

Range Bucket::group_shard() const {
  return {layout_.Shard(resources_.mesh.ShardOf(resources_.replicas.front())).begin,
          layout_.Shard(resources_.mesh.ShardOf(resources_.replicas.back())).end};
}

Range Bucket::OwnedBy(int rank) const {
  return resources_.zero.stage == 0 ? layout_.unsharded()
                                    : layout_.Shard(resources_.mesh.ShardOf(rank));
}

const std::string& Bucket::NameAt(int64_t index) const {
  const auto found = std::ranges::find_if(
      parameters_, [&](const Parameter* parameter) { return parameter->range.Contains(index); });
  return found == parameters_.end() ? name_ : (*found)->name;
}

void Bucket::Allocate() {
  BufferPool& pool = kind_.offloaded ? resources_.host : resources_.device;
  if (kind_.sharded) {
    const Range held = Stored(kind_.in_group ? group_shard() : owned());
    const at::ScalarType type = kind_.weights_are_master ? at::kFloat : stored_type();
    shard_ = kind_.on_disk
                 ? resources_.disk.value().Allocate(resources_.zero.param_path, held.size(), type)
                 : (kind_.in_group ? resources_.outgoing : pool).Allocate(held.size(), type);
    owned_weights_ = Slice(shard_, held, Stored(owned()));
  } else {
    const bool is_sent = kind_.trained && resources_.zero.stage > 0;
    unsharded_ = (is_sent ? resources_.outgoing : pool)
                     .Allocate(Stored(layout_.unsharded()).size(), stored_type());
    owned_weights_ = PartOfUnsharded(owned());
  }
  storage_ = transient() ? EmptyStorage(resources_.communicator.device()) : unsharded_.storage();
  if (kind_.trained && !kind_.weights_are_master) {
    values_ = resources_.AllocateState(owned().size(), at::kFloat);
  } else {
    values_ = kind_.quantized ? Nf4Array(owned_weights_) : owned_weights_;
  }
}

void Bucket::Load(const Source& source) {
  Allocate();
  for (Parameter* parameter : parameters_) {
    const Range part = OwnedPart(*parameter);
    const FlatArray values = Piece(*parameter, values_);
    const bool direct =
        values.in_memory() && values.device().is_cpu() && values.dtype() == at::kFloat;
    const at::Tensor out = direct ? values.memory() : at::empty(part.size(), at::kFloat);
    if (source(*parameter, part.empty() ? 0 : part.begin - parameter->range.begin, out) &&
        !direct) {
      values.CopyFrom(out);
    }
    parameter->initial_shard.reset();
    Point(*parameter, /*visible=*/true);
  }
  if (transient()) SetVisible(false);
  Republish();
}

void Bucket::Assemble(const std::string& what, const Parameter& parameter, const FlatArray& piece,
                      int64_t offset, const at::Tensor& out) const {
  Communicator& communicator = resources_.communicator;
  const Range wanted{parameter.range.begin + offset, parameter.range.begin + offset + out.numel()};
  const Range own = wanted.Within(owned());
  if (!own.empty())
    FlatArray(Slice(out, wanted, own)).CopyFrom(Slice(piece, OwnedPart(parameter), own));
  if (resources_.zero.stage == 0) return;
  for (int owner = 0; owner < communicator.size(); ++owner) {
    const Range part = wanted.Within(OwnedBy(owner));
    if (part.empty()) continue;
    communicator.Broadcast("get " + what + parameter.name, Slice(out, wanted, part), owner).Wait();
  }
}

bool Bucket::IsUntouched(const Parameter& parameter) const {
  const at::Tensor& tensor = parameter.tensor;
  if (parameter.lent) return true;
  if (tensor._version() != parameter.version) return false;
  if (no_memory_ && !pinned()) return tensor.numel() == 0;
  return tensor.storage().is_alias_of(storage_) &&
         tensor.storage_offset() == parameter.range.begin && tensor.is_contiguous();
}

bool Bucket::AdoptWrite(Parameter& parameter) {
  const at::Tensor& tensor = parameter.tensor;
  if (transient() || tensor.sizes() != parameter.shape || tensor.scalar_type() != dtype() ||
      tensor.device() != unsharded_.device()) {
    return false;
  }
  const at::Tensor weights = PartOfUnsharded(parameter.range);
  weights.copy_(tensor.flatten().clone());
  TakeWeights(parameter, weights);
  Point(parameter, /*visible=*/true);
  parameter.version = tensor._version();
  return true;
}

void Bucket::TakeWeights(const Parameter& parameter, const at::Tensor& weights) {
  const Range part = OwnedPart(parameter);
  if (part.empty()) return;
  const auto take = [this](Range, std::span<const at::Tensor> tiles) {
    const at::Tensor given = tiles[1].to(tiles[0].device());
    tiles[0].copy_(at::where(tiles[0].to(dtype()) == given, tiles[0], given));
  };
  Sweep()
      .Add({{Piece(parameter, values_), Intent::kUpdate},
            {Slice(weights.flatten(), parameter.range, part)}},
           take)
      .Run();
}

void Bucket::EmptyWhileSharded() {
  if (!transient()) return;
  no_memory_ = at::empty(0, at::device(resources_.communicator.device())).storage();
  SetVisible(false);
}

void Bucket::Lend(Parameter& parameter) {
  const at::Tensor copy =
      at::empty(parameter.shape, at::device(resources_.communicator.device()).dtype(dtype()));
  if (!transient() || pinned()) {
    copy.copy_(parameter.tensor);
  } else {
    Assemble("", parameter, Piece(parameter, values_), 0, copy.view(-1));
  }
  parameter.tensor.set_data(copy);
  parameter.lent = true;
}

void Bucket::TakeBack(Parameter& parameter) {
  parameter.lent = false;
  parameter.version = parameter.tensor._version();
  if (!transient() || !pinned()) return Point(parameter, !transient());
  Gather();
  SetVisible(true);
}

// The host waits for what it reads from disk. If it is the device too, it would gain nothing by
// that.
void Bucket::Prefetch() {
  if (!kind_.on_disk || !resources_.communicator.device().is_cpu()) return Fetch();
  if (!unsharded_.defined()) shard_.Prefetch();
}

void Bucket::Fetch() {
  if (unsharded_.defined() || std::ranges::all_of(parameters_, &Parameter::lent)) return;
  unsharded_ = resources_.outgoing.Borrow(Stored(layout_.unsharded()).size(), stored_type(),
                                          {Stream::kGather, Stream::kCompute});
  StartGather();
}

void Bucket::CancelPrefetch() {
  if (!kind_.sharded || pinned()) return;
  AwaitWeights();
  unsharded_.reset();
}

void Bucket::Gather() {
  resources_.streams.RequireCompute();
  Fetch();
  AwaitWeights();
}

void Bucket::Pin() {
  Gather();
  if (pins_++ == 0 && transient()) SetVisible(true);
}

void Bucket::Unpin(bool stay_prefetched) {
  if (--pins_ > 0 || !transient()) return;
  SetVisible(false);
  if (kind_.sharded && !stay_prefetched) unsharded_.reset();
}

void Bucket::Write(Range part, const std::function<void(const at::Tensor&)>& write) {
  if (!kind_.trained || kind_.weights_are_master) return write({});
  if (kind_.on_disk) {
    const at::Tensor rounded = at::empty(part.size(), at::device(values_.device()).dtype(dtype()));
    write(rounded);
    return Slice(owned_weights_, owned(), part).CopyFrom(rounded);
  }
  const at::Tensor weights = Slice(owned_weights_.memory(), owned(), part);
  if (values_.device() == weights.device()) return write(weights);
  if (!staging_.defined()) {
    resources_.last_staging = staging_ = resources_.optimizer_pool().Borrow(
        owned().size(), dtype(), {Stream::kCompute, Stream::kCopy});
  }
  const at::Tensor staged = Slice(staging_, owned(), part);
  write(staged);
  Streams& streams = resources_.streams;
  streams.Await(Stream::kCopy, streams.Record(Stream::kCompute));
  const c10::OptionalStreamGuard on_copy = streams.Use(Stream::kCopy);
  weights.copy_(staged, /*non_blocking=*/true);
}

void Bucket::Republish() {
  Write(owned(), [&](const at::Tensor& weights) {
    if (weights.defined()) FlatArray(weights).CopyFrom(values_);
  });
  Publish();
  AwaitWeights();
  if (kind_.quantized && pinned()) SetVisible(true);
}

void Bucket::Publish() {
  for (Parameter* parameter : parameters_) {
    // A graph that saved the old weights must refuse to run.
    BumpVersion(parameter->tensor);
    parameter->version = parameter->tensor._version();
  }
  const bool is_staged =
      kind_.trained && !kind_.on_disk && values_.device() != owned_weights_.device();
  written_ = resources_.streams.Record(is_staged ? Stream::kCopy : Stream::kCompute);
  staging_.reset();
  if (kind_.in_group) {
    resources_.streams.Await(Stream::kGather, written_);
    const c10::OptionalStreamGuard on_gather = resources_.streams.Use(Stream::kGather);
    GatherFromReplicas(shard_.memory());
  }
  if (unsharded_.defined() && resources_.zero.stage > 0) StartGather();
}

void Bucket::AwaitWeights(Streams::Place place) {
  FinishGather();
  resources_.streams.Await(Stream::kCompute, std::exchange(own_part_arrived_, nullptr), place);
}

void Bucket::StartGather() {
  Streams& streams = resources_.streams;
  streams.Await(Stream::kGather, written_);
  const c10::OptionalStreamGuard on_gather = streams.Use(Stream::kGather);
  if (kind_.sharded) {
    const at::Tensor own = PartOfUnsharded(kind_.in_group ? group_shard() : owned());
    if (kind_.on_disk) {
      FlatArray(own).CopyFrom(shard_);
    } else {
      own.copy_(shard_.memory(), /*non_blocking=*/true);
    }
  }
  own_part_arrived_ = streams.Record(Stream::kGather);
  if (!kind_.in_group) GatherFromReplicas(PartOfUnsharded(group_shard()));
  gather_ = resources_.communicator.AllGather("gather the weights of " + name_, unsharded_,
                                              resources_.shard_group);
}

void Bucket::GatherFromReplicas(const at::Tensor& group_shard) {
  resources_.communicator
      .AllGather("gather the replicas' weights of " + name_, group_shard, resources_.replicas)
      .Wait();
}

void Bucket::SetVisible(bool visible) {
  if (!visible) {
    Lock(storage_, name_);
    widened_.reset();
  } else if (unsharded_.defined() && kind_.quantized) {
    const PlainOps plain;
    widened_ = resources_.device.Borrow(layout_.unsharded().size(), dtype(), {});
    kernels::WidenNf4(unsharded_, widened_);
    Unlock(storage_, widened_);
  } else if (unsharded_.defined()) {
    Unlock(storage_, unsharded_);
  }
  for (const Parameter* parameter : parameters_) {
    if (!no_memory_) {
      (visible ? Show : Hide)(parameter->tensor);
    } else if (!parameter->lent) {
      Point(*parameter, visible);
    }
  }
}

void Bucket::Point(const Parameter& parameter, bool visible) {
  const PlainOps plain;
  if (!visible) return PointAt(parameter.tensor, no_memory_, dtype(), {0}, 0);
  PointAt(parameter.tensor, storage_, dtype(), parameter.shape, parameter.range.begin);
}

}  // namespace zerod
