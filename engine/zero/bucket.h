// A bucket is the parameters that live in one flat buffer: those of the same units that are alike
// in being trained and in being sharded. Most units are one bucket.
//
// Its tensors, each flat and in the bucket's coordinates:
//   unsharded  all the weights, in the engine's precision. The parameters are views into it.
//   shard      this rank's part of them, if the weights are sharded (stage 3). With no offload, the
//              master serves as the shard, and each gather rounds it. With hybrid sharding
//              it is the rank's part within its shard group, which each update gathers from the
//              replicas.
//   master     the owned range in fp32: the shard from stage 1 on, and everything at stage 0. In
//              fp32 and without offload it is the weights' own memory. A frozen bucket has none.
//   widened    only while a quantized bucket is pinned. The first two are then bytes of NF4, and
//   the
//              parameters view this.
//
// One storage, many buffers: the parameters of a sharded bucket view one storage for good. While
// the bucket is pinned that storage points at a pooled buffer, so whatever autograd saved in
// forward is valid again in backward. The engine writes only through the buffer's own tensor, which
// leaves the parameters' version counters alone.
//
// Streams: the owned weights are written on kCompute, or on kCopy if they come from another kind of
// memory. kGather awaits that, and kCompute awaits the gather before it reads or releases
// `unsharded`.

#ifndef ZEROD_ENGINE_ZERO_BUCKET_H_
#define ZEROD_ENGINE_ZERO_BUCKET_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "core/bucket_plan.h"
#include "core/config/config.h"
#include "core/shard_layout.h"
#include "engine/comm/communicator.h"
#include "engine/state/disk.h"
#include "engine/zero/buffer_pool.h"

namespace zerod {

class Bucket;

struct Parameter {
  std::string name;
  std::vector<std::string> aliases;
  at::Tensor tensor;
  std::vector<int64_t> shape;
  at::Tensor initial_shard;  // See ModelDescription. Until the bucket is loaded.
  Bucket* bucket = nullptr;
  Range range;
  size_t group = 0;
  int64_t version = 0;  // As the engine left it. Any other means a write behind its back.
  bool used = false;    // It has a gradient in this step.
  bool lent = false;    // See Bucket::Lend().
};

// What the parts of one engine share.
struct Resources {
  Communicator& communicator;
  ZeroConfig zero;
  at::ScalarType dtype;
  std::optional<at::ScalarType> frozen_matrix_type;
  Mesh mesh{communicator.size(), zero.shard_size};
  Group shard_group = mesh.ShardGroup(communicator.rank());
  Group replicas = mesh.Replicas(communicator.rank());
  Streams& streams = *communicator.streams();
  BufferPool device{communicator.streams(), communicator.device()};
  // Also on the device, for what is sent to other ranks.
  BufferPool outgoing{communicator.streams(), communicator.device(),
                      [this](int64_t bytes) { return communicator.AllocateForSending(bytes); }};
  // For what is offloaded, even if the device is a CPU.
  BufferPool host{communicator.streams(), at::kCPU,
                  [this](int64_t bytes) { return streams.AllocatePinned(bytes); }};
  // Kept until the next bucket has its own, so that one is updated while the other is copied.
  at::Tensor last_staging;
  std::optional<Disk> disk;  // If anything is offloaded to one.

  BufferPool& optimizer_pool() { return zero.offload_optimizer ? host : device; }
  // Zeros, where the optimizer's state is.
  FlatArray AllocateState(int64_t numel, at::ScalarType type) {
    return zero.optimizer_path.empty() ? optimizer_pool().Allocate(numel, type)
                                       : disk.value().Allocate(zero.optimizer_path, numel, type);
  }
  void Trim() {
    last_staging.reset();
    for (BufferPool* pool : {&device, &outgoing, &host}) pool->Trim();
  }
};

class Bucket {
 public:
  // Fills `out` (fp32) with a parameter's elements from `offset` on, or returns false.
  using Source = std::function<bool(const Parameter&, int64_t offset, const at::Tensor& out)>;

  Bucket(Resources& resources, std::string name, std::vector<Parameter*> parameters,
         BucketKind kind);
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;
  ~Bucket();

  // Collective. Allocates, fills the owned range, and takes over the parameters' memory.
  void Load(const Source& source);

  const std::string& name() const { return name_; }
  const std::vector<Parameter*>& parameters() const { return parameters_; }
  bool trained() const { return kind_.trained; }
  bool sharded() const { return kind_.sharded; }
  // Whether the parameters have their values only while it is pinned.
  bool transient() const { return kind_.sharded || kind_.quantized; }
  bool pinned() const { return pins_ > 0; }
  const c10::Storage& storage() const { return storage_; }
  const ShardLayout& layout() const { return layout_; }
  at::ScalarType dtype() const {
    return kind_.narrow ? resources_.frozen_matrix_type.value() : resources_.dtype;
  }
  // This rank's share of the work, even at stage 0; and that of all its replicas together.
  Range shard() const;
  Range group_shard() const;
  Range OwnedBy(int rank) const;
  Range owned() const { return OwnedBy(resources_.communicator.rank()); }
  // The name of the parameter that has this element, or the bucket's own for its padding.
  const std::string& NameAt(int64_t index) const;
  // The owned range at its best precision: the master, or a frozen bucket's weights.
  const FlatArray& values() const { return values_; }

  // Collective. Fills `out` with the parameter's elements from `offset` on, each from its owner's
  // `piece`, which is of the weights or of `what`.
  void Assemble(const std::string& what, const Parameter& parameter, const FlatArray& piece,
                int64_t offset, const at::Tensor& out) const;

  // Whether the parameter is still a view of this bucket, and only the engine has written to it.
  bool IsUntouched(const Parameter& parameter) const;
  // Takes what was written to an unsharded parameter as its value. False if that cannot be done.
  bool AdoptWrite(Parameter& parameter);
  // Makes `weights`, all of a parameter's, its value. An element that they leave alone keeps the
  // bits that the engine's precision cannot show. Republish() must follow.
  void TakeWeights(const Parameter& parameter, const at::Tensor& weights);

  // From now on a parameter is an empty tensor while it is sharded, and is not hidden.
  void EmptyWhileSharded();
  // Collective. Until TakeBack(), the parameter is an unsharded copy, and views of that stay valid
  // afterwards. A bucket whose parameters are all lent is not gathered.
  void Lend(Parameter& parameter);
  void TakeBack(Parameter& parameter);

  // The weights are unsharded from Pin() to the matching Unpin(). Prefetch() only starts the
  // gather.
  void Prefetch();
  void CancelPrefetch();
  void Pin();
  void Unpin(bool stay_prefetched = false);

  // To change weights: change values() on `part` inside `write`, which must also copy the result to
  // its argument if that is defined; then Publish(), which is collective, and AwaitWeights().
  void Write(Range part, const std::function<void(const at::Tensor& weights)>& write);
  void Publish();
  void AwaitWeights(Streams::Place place = Streams::Place::current());
  // The least that must come before values() change, if AwaitWeights() was left to the next Pin().
  void FinishGather() { gather_.Wait(); }
  // All three, for values() that are already changed.
  void Republish();

  // The call clock when a unit first used this bucket on the way to the next backward.
  static constexpr int64_t kNeverUsed = std::numeric_limits<int64_t>::max();
  int64_t first_use = kNeverUsed;

 private:
  at::ScalarType stored_type() const { return kind_.quantized ? at::kByte : dtype(); }
  // The same part of `unsharded_` or of `shard_`, in their own elements.
  Range Stored(Range part) const {
    return kind_.quantized ? Range{Nf4Bytes(part.begin), Nf4Bytes(part.end)} : part;
  }
  at::Tensor PartOfUnsharded(Range part) const { return Slice(unsharded_, {}, Stored(part)); }
  void Allocate();
  void Fetch();
  void StartGather();
  void GatherFromReplicas(const at::Tensor& group_shard);
  void Gather();
  void SetVisible(bool visible);
  void Point(const Parameter& parameter, bool visible);

  Resources& resources_;
  std::string name_;
  std::vector<Parameter*> parameters_;
  BucketKind kind_;
  ShardLayout layout_;

  // A sharded bucket is released (no `unsharded_`), arriving (`gather_` is in flight) or unsharded.
  c10::Storage storage_;
  at::Tensor unsharded_;
  at::Tensor widened_;
  Collective gather_;
  Event own_part_arrived_;
  int pins_ = 0;
  c10::Storage no_memory_;  // Set if sharded parameters are empty, and then theirs.

  FlatArray shard_;
  FlatArray owned_weights_;  // A range of that, or of `unsharded_`.
  Event written_;            // Of `owned_weights_`.
  FlatArray values_;
  at::Tensor staging_;  // New weights beside `values_`, on their way to another kind of memory.
};

inline Range OwnedPart(const Parameter& parameter) {
  return parameter.range.Within(parameter.bucket->owned());
}

// A parameter's elements in what holds its bucket's owned range.
inline FlatArray Piece(const Parameter& parameter, const FlatArray& owned) {
  return Slice(owned, parameter.bucket->owned(), OwnedPart(parameter));
}

// With its padding, so in whole blocks.
inline Range OwnedBlocks(const Parameter& parameter) {
  return parameter.range.Padded().Within(parameter.bucket->owned());
}

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_BUCKET_H_
