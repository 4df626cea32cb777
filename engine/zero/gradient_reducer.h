// Carries gradients from autograd to their owners. A micro-step is one micro-batch on each rank.
//
// A bucket's gradient tensors:
//   current  this rank's gradient of one micro-batch, unsharded, in the engine's precision. Pooled.
//   local    the fp32 sum of this rank's micro-steps, unsharded. Only where gradients are not
//            sharded: there it is reduced once a step, and otherwise each micro-step is.
//   group    with hybrid sharding, the fp32 sum of the shard group's micro-steps, on this rank's
//            part within the group. It goes to the replicas once a step.
//   sum      the step's fp32 gradient on the owned range, still multiplied by the loss scale.
//            Where the allocator keeps freed memory, a sharded one lasts only from its first
//            reduction to the step's end: its memory serves the first activations too. In a step
//            of one rank and one micro-step, `current` itself serves, until someone wants fp32.
//
// Buckets go in one order on every rank, so ranks that run different branches still agree.

#ifndef ZEROD_ENGINE_ZERO_GRADIENT_REDUCER_H_
#define ZEROD_ENGINE_ZERO_GRADIENT_REDUCER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/step_rule.h"
#include "engine/torch_compat/autograd.h"
#include "engine/zero/bucket.h"
#include "engine/zero/gradient_exchange.h"
#include "zerod/layer_hooks.h"

namespace zerod {

class GradientReducer : public std::enable_shared_from_this<GradientReducer> {
 public:
  // For `frees_early`, see ModelDescription.
  GradientReducer(Resources& resources, std::vector<Bucket*> buckets, const TrainConfig& config,
                  bool frees_early);

  // Has autograd deliver the buckets' gradients here, and no longer to the parameters' grad().
  void Attach();

  // Collective. Only ranks below `busy_ranks` have a micro-batch that counts.
  // Autograd's gradients are multiplied by `factor` as they arrive.
  void BeginMicroStep(int busy_ranks, bool is_last, double factor);
  double factor() const { return factor_; }
  bool in_micro_step() const { return in_micro_step_; }
  GradientBuffer Claim(Parameter& parameter);
  // As one matrix, if they lie end to end and all or none of them have a gradient yet.
  std::optional<GradientBuffer> ClaimJointly(std::span<Parameter* const> parameters);
  // Backward is done with all that forward did after `tick` of the call clock.
  void ReduceUsedAfter(int64_t tick);
  void EndMicroStep();

  // From the last micro-step's end until EndStep(). kCompute awaits it, or the host if it is
  // offloaded.
  const FlatArray& sum(const Bucket& bucket) const;
  const FlatArray& SumInAnyType(const Bucket& bucket) const;

  // What the kernels have found in this rank's shard, wherever they ran.
  struct Findings {
    at::Tensor squares;
    at::Tensor faults;
  };
  Findings Measure() const;
  // From `findings` on the host: the squared norm, and where an Inf or NaN came from.
  void Report(const Findings& findings, StepReport& report) const;
  void EndStep(bool overflowed);

 private:
  struct Gradients {
    at::Tensor current;
    at::Tensor local;
    at::Tensor group;
    mutable FlatArray sum;
    std::unordered_set<const Parameter*> in_current;  // Written to `current`.
    std::unordered_set<const Parameter*> gone;  // In an earlier `current` of the same backward.
    bool has_local = false;
    bool has_group = false;
    bool has_sum = false;
  };

  struct Crossing {
    const Bucket* bucket;
    bool overwrite;
  };

  bool IsSummedLocally(const Bucket& bucket) const;
  bool IsSole(const Bucket& bucket) const;
  at::Tensor NewBuffer(const Bucket& bucket);
  void AgreeOnOrder();
  void CheckLateGradient(const Parameter& parameter);
  void ReduceLateGradients();
  at::Tensor SealBuffer(const Bucket& bucket);
  void StartReduction(Bucket& bucket);
  void FinishInGroup();
  static FlatArray ShardOf(const Bucket& bucket, const FlatArray& owned) {
    return Slice(owned, bucket.owned(), bucket.shard());
  }
  // The one that sees each rank's own terms.
  const GradientExchange& first_exchange() const { return in_group_ ? *in_group_ : exchange_; }
  int rank() const { return resources_.communicator.rank(); }

  Resources& resources_;
  std::vector<Bucket*> order_;
  std::optional<GradientExchange> in_group_;
  GradientExchange exchange_;         // To the owners: among all ranks, or else among the replicas.
  std::optional<Crossing> crossing_;  // It goes to the replicas when `in_group_` has finished it.
  bool order_agreed_ = false;
  bool reproducible_;
  bool each_micro_step_;
  bool sums_are_transient_;
  bool frees_early_;
  bool warned_of_bypass_ = false;
  std::unordered_map<const Bucket*, Gradients> gradients_;
  std::vector<NodePtr> collectors_;

  bool in_micro_step_ = false;
  bool is_last_micro_step_ = false;
  int busy_ranks_ = 0;
  double factor_ = 1;
  size_t reduced_ = 0;  // Of `order_`, in this micro-step.
};

// ClaimGradientBuffer(), for one parameter or for matrices that are stacked.
std::optional<GradientBuffer> ClaimJointGradientBuffer(at::TensorList parameters);

// Whether a live engine collects this tensor's gradient.
bool IsCollected(const at::Tensor& parameter);

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_GRADIENT_REDUCER_H_
