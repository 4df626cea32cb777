#include "engine/zero/bucket.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "core/shape.h"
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
  if (kind_.sharded && pinned()) SetVisible(false);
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

void Bucket::Load(const Source& source) {
  BufferPool& pool = kind_.offloaded ? resources_.host : resources_.device;
  if (kind_.sharded) {
    storage_ = EmptyStorage(resources_.communicator.device());
    const Range held = kind_.in_group ? group_shard() : owned();
    shard_ = (kind_.in_group ? resources_.outgoing : pool)
                 .Allocate(held.size(), kind_.weights_are_master ? at::kFloat : dtype());
    owned_weights_ = Slice(shard_, held, owned());
  } else {
    const bool is_sent = kind_.trained && resources_.zero.stage > 0;
    unsharded_ =
        (is_sent ? resources_.outgoing : pool).Allocate(layout_.unsharded().size(), dtype());
    storage_ = unsharded_.storage();
    owned_weights_ = Slice(unsharded_, layout_.unsharded(), owned());
  }
  values_ = kind_.trained && !kind_.weights_are_master
                ? resources_.optimizer_pool().Allocate(owned().size(), at::kFloat)
                : owned_weights_;

  for (Parameter* parameter : parameters_) {
    const Range part = parameter->range.Within(owned());
    const at::Tensor values = Slice(values_, owned(), part);
    const bool direct = values.is_cpu() && values.scalar_type() == at::kFloat;
    const at::Tensor out = direct ? values : at::empty(part.size(), at::kFloat);
    source(*parameter, part.empty() ? 0 : part.begin - parameter->range.begin, out);
    if (!direct) values.copy_(out);
    parameter->initial_shard.reset();
    Point(*parameter, /*visible=*/true);
  }
  if (kind_.sharded) SetVisible(false);
  Republish();
}

void Bucket::Assemble(const std::string& what, const Parameter& parameter, const at::Tensor& piece,
                      int64_t offset, const at::Tensor& out) const {
  Communicator& communicator = resources_.communicator;
  const Range wanted{parameter.range.begin + offset, parameter.range.begin + offset + out.numel()};
  const Range own = wanted.Within(owned());
  if (!own.empty()) Slice(out, wanted, own).copy_(Slice(piece, OwnedPart(parameter), own));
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
  if (kind_.sharded || tensor.sizes() != parameter.shape || tensor.scalar_type() != dtype() ||
      tensor.device() != unsharded_.device()) {
    return false;
  }
  const at::Tensor weights = Slice(unsharded_, layout_.unsharded(), parameter.range);
  weights.copy_(tensor.flatten().clone());
  TakeWeights(parameter, weights);
  Point(parameter, /*visible=*/true);
  parameter.version = tensor._version();
  return true;
}

void Bucket::TakeWeights(const Parameter& parameter, const at::Tensor& weights) {
  const Range part = OwnedPart(parameter);
  if (part.empty()) return;
  const at::Tensor piece = Piece(parameter, values_);
  const at::Tensor own = Slice(weights.flatten(), parameter.range, part).to(piece.device());
  piece.copy_(at::where(piece.to(dtype()) == own, piece, own));
}

void Bucket::EmptyWhileSharded() {
  if (!kind_.sharded) return;
  no_memory_ = at::empty(0, at::device(resources_.communicator.device())).storage();
  SetVisible(false);
}

void Bucket::Lend(Parameter& parameter) {
  const at::Tensor copy =
      at::empty(parameter.shape, at::device(resources_.communicator.device()).dtype(dtype()));
  if (!kind_.sharded || pinned()) {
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
  if (!kind_.sharded || !pinned()) return Point(parameter, !kind_.sharded);
  Gather();
  SetVisible(true);
}

void Bucket::Prefetch() {
  if (unsharded_.defined() || std::ranges::all_of(parameters_, &Parameter::lent)) return;
  unsharded_ = resources_.outgoing.Borrow(layout_.unsharded().size(), dtype(),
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
  Prefetch();
  AwaitWeights();
}

void Bucket::Pin() {
  Gather();
  if (pins_++ == 0 && kind_.sharded) SetVisible(true);
}

void Bucket::Unpin(bool stay_prefetched) {
  if (--pins_ > 0 || !kind_.sharded) return;
  SetVisible(false);
  if (!stay_prefetched) unsharded_.reset();
}

void Bucket::Write(Range part, const std::function<void(const at::Tensor&)>& write) {
  const at::Tensor weights = Slice(owned_weights_, owned(), part);
  if (values_.device() == weights.device()) {
    return write(values_.is_same(owned_weights_) ? at::Tensor() : weights);
  }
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
    if (weights.defined()) weights.copy_(values_);
  });
  Publish();
  AwaitWeights();
}

void Bucket::Publish() {
  for (Parameter* parameter : parameters_) {
    // A graph that saved the old weights must refuse to run.
    BumpVersion(parameter->tensor);
    parameter->version = parameter->tensor._version();
  }
  written_ = resources_.streams.Record(
      values_.device() == owned_weights_.device() ? Stream::kCompute : Stream::kCopy);
  staging_.reset();
  if (kind_.in_group) {
    resources_.streams.Await(Stream::kGather, written_);
    const c10::OptionalStreamGuard on_gather = resources_.streams.Use(Stream::kGather);
    GatherFromReplicas(shard_);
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
    Slice(unsharded_, layout_.unsharded(), kind_.in_group ? group_shard() : owned())
        .copy_(shard_, /*non_blocking=*/true);
  }
  own_part_arrived_ = streams.Record(Stream::kGather);
  if (!kind_.in_group) GatherFromReplicas(Slice(unsharded_, layout_.unsharded(), group_shard()));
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
