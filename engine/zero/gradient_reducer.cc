#include "engine/zero/gradient_reducer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <iostream>
#include <optional>
#include <utility>

#include "core/chunk_sizes.h"
#include "engine/check.h"
#include "engine/device/tensor_heap.h"
#include "engine/kernels/kernels.h"
#include "engine/torch_compat/autograd.h"
#include "engine/torch_compat/plain_ops.h"

namespace zerod {
namespace {

namespace autograd = torch::autograd;

// A parameter's last node in autograd's graph.
struct Collector : AccumulateGrad {
  Collector(Parameter& parameter, std::weak_ptr<GradientReducer> reducer)
      : AccumulateGrad(parameter.tensor), parameter(&parameter), reducer(std::move(reducer)) {}

  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    const at::Tensor& gradient = gradients.at(0);
    if (!gradient.defined()) return {};
    const std::shared_ptr<GradientReducer> live = reducer.lock();
    ZEROD_REQUIRE(live && live->in_micro_step(), variable.name(),
                  " got a gradient outside its engine's Backward(). Call that in place of "
                  "loss.backward(); to pass another engine's loss through this model, switch off "
                  "its parameters' requires_grad for that forward");
    const PlainOps plain;
    const auto [buffer, is_empty] = live->Claim(*parameter);
    if (is_empty && !gradient.is_sparse() && live->factor() == 1) {
      buffer.copy_(gradient);
    } else {
      (is_empty ? buffer.zero_() : buffer).add_(gradient, live->factor());
    }
    return {};
  }

  Parameter* parameter;  // Valid while `reducer` is.
  std::weak_ptr<GradientReducer> reducer;
};

std::pair<std::shared_ptr<GradientReducer>, Parameter*> FindReducer(const at::Tensor& parameter) {
  const NodePtr node = FindGradAccumulator(parameter);
  const auto* collector = dynamic_cast<const Collector*>(node.get());
  if (collector == nullptr) return {};
  return {collector->reducer.lock(), collector->parameter};
}

FlatArray InFp32(const FlatArray& sum) {
  return sum.dtype() == at::kFloat ? sum : sum.memory().to(at::kFloat);
}

}  // namespace

bool IsCollected(const at::Tensor& parameter) { return FindReducer(parameter).first != nullptr; }

std::optional<GradientBuffer> ClaimGradientBuffer(const at::Tensor& parameter) {
  return ClaimJointGradientBuffer(parameter);
}

std::optional<GradientBuffer> ClaimJointGradientBuffer(at::TensorList parameters) {
  std::vector<Parameter*> all;
  std::shared_ptr<GradientReducer> reducer;
  for (const at::Tensor& parameter : parameters) {
    std::tie(reducer, all.emplace_back()) = FindReducer(parameter);
    // autograd::grad() returns its gradients.
    if (!reducer || !reducer->in_micro_step() || reducer->factor() != 1 ||
        HasGradHooks(parameter) || BackwardWantsSomeInputs()) {
      return std::nullopt;
    }
  }
  const PlainOps plain;
  return all.size() == 1 ? reducer->Claim(*all[0]) : reducer->ClaimJointly(all);
}

GradientReducer::GradientReducer(Resources& resources, std::vector<Bucket*> buckets,
                                 const TrainConfig& config, bool frees_early)
    : resources_(resources),
      order_(std::move(buckets)),
      exchange_(resources, order_,
                ReducesInGroups(config) ? resources.replicas : resources.mesh.Owners(),
                &Bucket::shard, !config.reproducible && !resources.mesh.hybrid()),
      reproducible_(config.reproducible),
      each_micro_step_(ReducesEachMicroStep(config)),
      sums_are_transient_(resources.zero.stage >= 2 && !resources.zero.offload_optimizer &&
                          AllocatorKeepsMemory(resources.communicator.device())),
      frees_early_(frees_early) {
  if (ReducesInGroups(config)) {
    in_group_.emplace(resources, order_, resources.shard_group, &Bucket::group_shard,
                      /*may_scatter=*/false);
  }
  for (const Bucket* bucket : order_) {
    Gradients& gradients = gradients_[bucket];
    const Range unsharded = bucket->layout().unsharded();
    if (in_group_) {
      gradients.group = resources.outgoing.Allocate(bucket->group_shard().size(), at::kFloat);
    }
    if (sums_are_transient_) continue;
    if (!each_micro_step_)
      gradients.local = resources.outgoing.Allocate(unsharded.size(), at::kFloat);
    if (!each_micro_step_ && !resources.zero.offload_optimizer) {
      gradients.sum = Slice(gradients.local, unsharded, bucket->owned());
    } else if (resources.zero.stage == 0) {
      gradients.sum = resources.outgoing.Allocate(unsharded.size(), at::kFloat);
    } else {
      gradients.sum = resources.AllocateState(bucket->owned().size(), at::kFloat);
    }
  }
}

bool GradientReducer::IsSummedLocally(const Bucket& bucket) const {
  return !each_micro_step_ && !gradients_.at(&bucket).has_sum;
}

bool GradientReducer::IsSole(const Bucket& bucket) const {
  return sums_are_transient_ && resources_.communicator.size() == 1 && is_last_micro_step_ &&
         !gradients_.at(&bucket).has_sum;
}

at::Tensor GradientReducer::NewBuffer(const Bucket& bucket) {
  if (IsSole(bucket)) {
    return at::empty(bucket.owned().size(),
                     at::device(resources_.communicator.device()).dtype(resources_.dtype));
  }
  // Memory to send from serves no activation. For a large bucket, a CPU saves more by copying each
  // tile there than the copies cost.
  const bool is_copied = frees_early_ && sums_are_transient_ &&
                         resources_.communicator.device().is_cpu() &&
                         bucket.shard().size() > 2 * kReductionTile;
  BufferPool& pool = each_micro_step_ && !is_copied ? resources_.outgoing : resources_.device;
  return pool.Borrow(bucket.layout().unsharded().size(), resources_.dtype,
                     {.last = IsSummedLocally(bucket) ? Stream::kCompute : Stream::kReduce});
}

void GradientReducer::Attach() {
  for (const Bucket* bucket : order_) {
    for (Parameter* parameter : bucket->parameters()) {
      collectors_.push_back(MakeNode<Collector>(*parameter, weak_from_this()));
      SetGradAccumulator(parameter->tensor, collectors_.back());
    }
  }
}

void GradientReducer::BeginMicroStep(int busy_ranks, bool is_last, double factor) {
  if (!std::exchange(order_agreed_, true)) AgreeOnOrder();
  in_micro_step_ = true;
  is_last_micro_step_ = is_last;
  busy_ranks_ = busy_ranks;
  factor_ = factor;
  reduced_ = 0;
  for (auto& [bucket, gradients] : gradients_) gradients.gone.clear();
}

// The reverse of rank 0's first forward, so that each bucket can go as soon as it is complete.
void GradientReducer::AgreeOnOrder() {
  std::vector<int64_t> first_uses;
  first_uses.reserve(order_.size());
  for (const Bucket* bucket : order_) first_uses.push_back(bucket->first_use);
  const at::Tensor ticks =
      resources_.communicator.GatherCopies("begin the first backward", at::tensor(first_uses))[0];
  const at::Tensor places = at::argsort(ticks, /*stable=*/true, 0, /*descending=*/true);
  const std::vector<Bucket*> buckets = order_;
  for (int64_t i = 0; i < places.numel(); ++i) order_[i] = buckets[places[i].item<int64_t>()];
}

void GradientReducer::CheckLateGradient(const Parameter& parameter) {
  // The two parts would be added in an order that depends on the number of ranks.
  ZEROD_REQUIRE(!reproducible_ || !gradients_.at(parameter.bucket).gone.contains(&parameter),
                parameter.name,
                " is used before its unit runs, which cannot be reproducible. Register it in the "
                "module that uses it, too");
  if (parameter.bucket->first_use == Bucket::kNeverUsed &&
      !std::exchange(warned_of_bypass_, true)) {
    std::cerr << "zerod: " << parameter.name
              << " has a gradient, but its unit never ran, which costs time and memory. Call "
                 "forward() on the zerod::Unit, and not on its base class\n";
  }
}

GradientBuffer GradientReducer::Claim(Parameter& parameter) {
  CheckLateGradient(parameter);
  Gradients& gradients = gradients_.at(parameter.bucket);
  const Range unsharded = parameter.bucket->layout().unsharded();
  if (!gradients.current.defined()) gradients.current = NewBuffer(*parameter.bucket);
  if (rank() < busy_ranks_) parameter.used = true;
  return {Slice(gradients.current, unsharded, parameter.range).view(parameter.shape),
          gradients.in_current.insert(&parameter).second};
}

std::optional<GradientBuffer> GradientReducer::ClaimJointly(
    std::span<Parameter* const> parameters) {
  const Parameter& first = *parameters.front();
  const auto is_empty = [&](const Parameter* parameter) {
    return !gradients_.at(parameter->bucket).in_current.contains(parameter);
  };
  Range all{first.range.begin, first.range.begin};
  for (const Parameter* parameter : parameters) {
    if (parameter->bucket != first.bucket || parameter->range.begin != all.end ||
        is_empty(parameter) != is_empty(&first)) {
      return std::nullopt;
    }
    all.end = parameter->range.end;
  }
  const bool was_empty = is_empty(&first);
  for (Parameter* parameter : parameters) Claim(*parameter);
  const at::Tensor flat =
      Slice(gradients_.at(first.bucket).current, first.bucket->layout().unsharded(), all);
  return GradientBuffer{flat.view({-1, first.shape.back()}), was_empty};
}

void GradientReducer::ReduceUsedAfter(int64_t tick) {
  while (reduced_ < order_.size() && order_[reduced_]->first_use > tick) {
    StartReduction(*order_[reduced_++]);
  }
}

void GradientReducer::EndMicroStep() {
  while (reduced_ < order_.size()) StartReduction(*order_[reduced_++]);
  if (in_group_) {
    // A late gradient would begin a group's sum anew.
    FinishInGroup();
    exchange_.Finish();
  }
  ReduceLateGradients();
  if (in_group_) FinishInGroup();
  exchange_.Finish();
  if (is_last_micro_step_ && resources_.zero.stage == 0) {
    std::vector<std::pair<const Bucket*, at::Tensor>> sums;
    sums.reserve(order_.size());
    for (const Bucket* bucket : order_)
      sums.emplace_back(bucket, gradients_.at(bucket).sum.memory());
    exchange_.Share(sums);
  }
  in_micro_step_ = false;
}

// A parameter that was used outside its unit can get its gradient after its bucket has gone, and
// may do so on some ranks only.
void GradientReducer::ReduceLateGradients() {
  std::vector<uint8_t> own;
  own.reserve(order_.size());
  for (const Bucket* bucket : order_) own.push_back(gradients_.at(bucket).current.defined());
  const at::Tensor late = at::tensor(own);
  if (each_micro_step_ || is_last_micro_step_) {
    resources_.communicator.TakeMaximum("end a backward", late);
  }
  for (size_t i = 0; i < order_.size(); ++i) {
    if (late.const_data_ptr<uint8_t>()[i] != 0) StartReduction(*order_[i]);
  }
}

// Takes the micro-step's buffer, with zeros wherever nothing was written.
at::Tensor GradientReducer::SealBuffer(const Bucket& bucket) {
  Gradients& gradients = gradients_.at(&bucket);
  const Range unsharded = bucket.layout().unsharded();
  at::Tensor current = std::exchange(gradients.current, {});
  if (!current.defined()) current = NewBuffer(bucket);
  int64_t done = 0;
  const auto zero_up_to = [&](int64_t end) {
    if (end > done) Slice(current, unsharded, {done, end}).zero_();
  };
  for (const Parameter* parameter : bucket.parameters()) {
    if (!gradients.in_current.contains(parameter)) continue;
    zero_up_to(parameter->range.begin);
    done = parameter->range.end;
  }
  zero_up_to(unsharded.end);
  gradients.gone = std::exchange(gradients.in_current, {});
  return current;
}

void GradientReducer::StartReduction(Bucket& bucket) {
  Communicator& communicator = resources_.communicator;
  Gradients& gradients = gradients_.at(&bucket);
  at::Tensor sent = SealBuffer(bucket);
  if (IsSole(bucket)) {
    gradients.sum = sent;
    gradients.has_sum = true;
    return;
  }
  int ranks = busy_ranks_;
  if (IsSummedLocally(bucket)) {
    const bool overwrite = !std::exchange(gradients.has_local, true);
    if (rank() < busy_ranks_) {
      kernels::AddInOrder(gradients.local, {&sent, 1}, overwrite);
    } else if (overwrite) {
      gradients.local.zero_();
    }
    if (!is_last_micro_step_) return;
    sent = gradients.local;
    ranks = communicator.size();
  }

  if (in_group_) {
    FinishInGroup();
    in_group_->Start(bucket, sent, ranks, gradients.group,
                     !std::exchange(gradients.has_group, !is_last_micro_step_));
    if (!is_last_micro_step_) return;
  }
  if (gradients.sum.defined()) {
    gradients.sum = InFp32(gradients.sum);
  } else {
    // The step's last buffer would lie idle until the next step, so in fp32 it takes the sum. Not
    // with streams: it would go back with an event of kReduce, while the update still reads it.
    // Others are made on kCompute, whose freed activations the allocator gives to no other stream.
    const bool in_place = sent.is_cpu() && is_last_micro_step_ && &bucket == order_.back() &&
                          sent.dtype() == at::kFloat;
    gradients.sum = in_place ? Slice(sent, bucket.layout().unsharded(), bucket.owned())
                             : at::empty(bucket.owned().size(), sent.options().dtype(at::kFloat));
  }
  const bool overwrite = !std::exchange(gradients.has_sum, true);
  if (in_group_) {
    crossing_ = {&bucket, overwrite};
  } else {
    exchange_.Start(bucket, sent, ranks, ShardOf(bucket, gradients.sum), overwrite);
  }
}

void GradientReducer::FinishInGroup() {
  in_group_.value().Finish();
  if (const std::optional<Crossing> crossing = std::exchange(crossing_, std::nullopt)) {
    const Bucket& bucket = *crossing->bucket;
    const Gradients& gradients = gradients_.at(&bucket);
    exchange_.Start(bucket, gradients.group, resources_.communicator.size(),
                    ShardOf(bucket, gradients.sum), crossing->overwrite);
  }
}

const FlatArray& GradientReducer::sum(const Bucket& bucket) const {
  const PlainOps plain;
  return gradients_.at(&bucket).sum = InFp32(SumInAnyType(bucket));
}

const FlatArray& GradientReducer::SumInAnyType(const Bucket& bucket) const {
  if (resources_.zero.offload_optimizer) {
    resources_.streams.AwaitOnHost(exchange_.summed(bucket));
  } else {
    resources_.streams.Await(Stream::kCompute, exchange_.summed(bucket));
  }
  return gradients_.at(&bucket).sum;
}

// In the order of their reductions, so the host measures an offloaded sum while backward goes on.
GradientReducer::Findings GradientReducer::Measure() const {
  const at::Tensor squares =
      at::zeros(kernels::kSquareWords,
                at::device(gradients_.at(order_.front()).sum.device()).dtype(at::kLong));
  Sweep sweep;
  for (const Bucket* bucket : order_) {
    sweep.Then([this, bucket] { SumInAnyType(*bucket); })
        .Add({{ShardOf(*bucket, gradients_.at(bucket).sum)}},
             [&](Range, std::span<const at::Tensor> tiles) {
               kernels::AddSquares(tiles[0], squares);
             });
  }
  sweep.Run();
  return {squares, first_exchange().faults()};
}

void GradientReducer::Report(const Findings& findings, StepReport& report) const {
  report.squared_norm = kernels::ReadSquares(findings.squares);
  // In a shard group, a rank sees terms that end in a replica's shard.
  if ((report.squared_norm.finite() && !in_group_) || !exchange_.sees_terms()) return;
  for (const Bucket* bucket : order_) {
    report.fault = first_exchange().FindFault(*bucket, findings.faults);
    if (report.fault) return;
  }
  if (in_group_) return;
  // With no fault on the way in, a sum itself overflowed, or was set.
  for (const Bucket* bucket : order_) {
    const at::Tensor finite = ShardOf(*bucket, SumInAnyType(*bucket)).Read().isfinite();
    if (finite.all().item<bool>()) continue;
    const auto index = finite.to(at::kByte).argmin().item<int64_t>();
    report.fault = {rank(), bucket->NameAt(bucket->shard().begin + index)};
    return;
  }
}

void GradientReducer::EndStep(bool overflowed) {
  for (auto& [bucket, gradients] : gradients_) {
    gradients.has_local = gradients.has_group = gradients.has_sum = false;
    if (sums_are_transient_) gradients.sum = {};
    gradients.sum.Forget();
    for (Parameter* parameter : bucket->parameters()) parameter->used = false;
  }
  exchange_.EndStep(overflowed);
  if (in_group_) in_group_->EndStep(overflowed);
  // The next forward can use the memory into which gradients were received, too.
  if (sums_are_transient_) resources_.device.Trim();
}

}  // namespace zerod
