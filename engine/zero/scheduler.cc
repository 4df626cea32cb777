#include "engine/zero/scheduler.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "engine/check.h"
#include "engine/torch_compat/autograd.h"
#include "engine/torch_compat/functorch.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/call_context.h"
#include "engine/zero/model_description.h"
#include "zerod/unit.h"

namespace zerod::internal {
namespace {

constexpr int64_t kBeforeAllCalls = std::numeric_limits<int64_t>::min();

bool ViewsShardedWeights(const at::Tensor& tensor, const std::vector<Bucket*>& buckets) {
  return tensor.has_storage() && std::ranges::any_of(buckets, [&](const Bucket* bucket) {
           return bucket->sharded() &&
                  tensor.storage().is_alias_of(bucket->parameters().front()->tensor.storage());
         });
}

}  // namespace

void UnitBase::Bind(std::weak_ptr<Scheduler> scheduler, int index) {
  scheduler_ = std::move(scheduler);
  index_ = index;
}

void UnitBase::RunErased(const std::function<void(std::vector<at::Tensor*>&)>& function) {
  if (const std::shared_ptr<Scheduler> scheduler = scheduler_.lock()) {
    scheduler->Run(index_, function);
  } else {
    std::vector<at::Tensor*> outputs;
    function(outputs);
  }
}

Scheduler::Scheduler(std::vector<std::vector<Bucket*>> unit_buckets, Options options)
    : units_(std::move(unit_buckets)), options_(std::move(options)) {
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    if (IsSharded(unit)) predicted_.push_back(unit);
  }
}

void Scheduler::Run(int unit, const std::function<void(std::vector<at::Tensor*>&)>& function) {
  // A call during a backward is a recomputation's second run.
  const bool replay = InBackward();
  const bool outermost = depth_ == 0;
  if (outermost && !replay) BeginOutermost(unit);

  const Timeline::Span span(
      *options_.timeline, Timeline::Kind::kCompute,
      unit == kRootUnit ? std::string_view("forward") : options_.unit_names[unit]);
  const int64_t begin = ++call_context.clock;
  const uint64_t first_node = NextNodeNumber();
  if (at::GradMode::is_enabled() && !replay) {
    for (Bucket* bucket : units_[unit]) bucket->first_use = std::min(bucket->first_use, begin);
  }
  std::optional<BorrowedGenerator> generator;
  if (const std::optional<uint64_t> seed = outermost ? SeedFor(begin, replay) : std::nullopt) {
    generator.emplace(options_.device).SetSeed(*seed);
  }

  Pin(unit, tracing_ && !replay ? TraceAndPredict(unit) : kNone);
  ++depth_;
  const absl::Cleanup leave = [this, unit, cache = at::autocast::is_autocast_cache_enabled(),
                               save_on_host = call_context.save_on_host,
                               device = call_context.device] {
    at::autocast::set_autocast_cache_enabled(cache);
    call_context.save_on_host = save_on_host;
    call_context.device = device;
    --depth_;
    Unpin(unit);
  };
  // Autocast's cache would keep unsharded copies of the weights, and serve them after an update.
  at::autocast::set_autocast_cache_enabled(false);
  call_context.save_on_host = options_.save_on_host;
  call_context.device = options_.device;

  std::vector<at::Tensor*> outputs;
  function(outputs);
  for (at::Tensor* output : outputs) {
    if (ViewsShardedWeights(UnwrapTransforms(*output).back(), units_[unit]))
      *output = output->clone();
  }
  WatchOutputs({unit, begin, ++call_context.clock, replay ? kNone : last_watched_}, first_node,
               outputs);

  if (outermost && tracing_ && !replay) {
    predicted_ = trace_;
    CancelPrefetch();
    // Backward begins in the root, so unless that is the whole model, its buffer waits for it.
    if (at::GradMode::is_enabled() && units_.size() > 1) prefetched_ = kRootUnit;
  }
}

void Scheduler::BeginOutermost(int unit) {
  Settle();
  tracing_ = unit == kRootUnit;
  trace_.clear();
  if (tracing_) last_watched_ = kNone;
  // Not at the end of a backward, since another may follow for a forward that has already run.
  if (at::GradMode::is_enabled() && std::exchange(first_uses_are_stale_, false)) {
    for (const std::vector<Bucket*>& buckets : units_) {
      for (Bucket* bucket : buckets) bucket->first_use = Bucket::kNeverUsed;
    }
    // Below stage 3, the root's parameters can be used at any time.
    for (Bucket* bucket : units_[kRootUnit]) bucket->first_use = kBeforeAllCalls;
  }
}

std::optional<uint64_t> Scheduler::SeedFor(int64_t tick, bool replay) {
  if (!options_.next_seed) return std::nullopt;
  if (replay) {
    const auto found = seeds_to_replay_.find(tick);
    return found == seeds_to_replay_.end() ? std::nullopt : std::optional(found->second);
  }
  const uint64_t seed = options_.next_seed();
  if (call_context.will_be_recomputed) {
    constexpr size_t kForwardsAwaitingBackward = 4096;
    if (seeds_to_replay_.size() == kForwardsAwaitingBackward) {
      seeds_to_replay_.erase(seeds_to_replay_.begin());
    }
    seeds_to_replay_[tick] = seed;
  }
  return seed;
}

int Scheduler::TraceAndPredict(int unit) {
  if (!IsSharded(unit)) return kNone;
  trace_.push_back(unit);
  const size_t next = trace_.size();
  return next < predicted_.size() && predicted_[next - 1] == unit ? predicted_[next] : kNone;
}

void Scheduler::Pin(int unit, int prefetch) {
  const PlainOps plain;
  const bool was_whole = std::ranges::all_of(
      units_[unit], [](const Bucket* bucket) { return !bucket->sharded() || bucket->pinned(); });
  if (!was_whole && prefetched_ != unit) CancelPrefetch();
  for (Bucket* bucket : units_[unit]) bucket->Prefetch();
  for (Bucket* bucket : units_[unit]) bucket->Pin();
  if (prefetched_ == unit) prefetched_ = kNone;

  if (!options_.prefetch || prefetch == kNone || prefetched_ != kNone) return;
  if (std::ranges::any_of(open_, [&](const auto& call) { return call->unit == prefetch; })) return;
  prefetched_ = prefetch;
  for (Bucket* bucket : units_[prefetch]) bucket->Prefetch();
}

void Scheduler::Unpin(int unit) {
  for (Bucket* bucket : units_[unit]) bucket->Unpin(unit == prefetched_);
}

void Scheduler::CancelPrefetch() {
  if (prefetched_ == kNone) return;
  for (Bucket* bucket : units_[std::exchange(prefetched_, kNone)]) bucket->CancelPrefetch();
}

void Scheduler::WatchOutputs(Call call, uint64_t first_node,
                             const std::vector<at::Tensor*>& outputs) {
  const auto shared = std::make_shared<Call>(call);
  const auto watch = [&](const at::Tensor& tensor) {
    // An older node is an input's, passed through.
    const NodePtr& node = tensor.grad_fn();
    if (!node || node->sequence_nr() < first_node) return;
    CallBeforeNode(*node, [weak = weak_from_this(), shared] {
      if (const std::shared_ptr<Scheduler> scheduler = weak.lock()) scheduler->Open(shared);
    });
    if (IsSharded(call.unit)) last_watched_ = call.unit;
  };
  for (const at::Tensor* output : outputs) {
    for (const at::Tensor& layer : UnwrapTransforms(*output)) {
      watch(layer);
      // Changing a view in place takes its node out of the graph, and leaves its base's in.
      if (layer.is_view()) watch(at::Tensor(layer._base()));
    }
  }
}

void Scheduler::Open(const std::shared_ptr<Call>& call) {
  if (call->open) return;
  const PlainOps plain;
  if (!std::exchange(end_is_watched_, true)) {
    CallAfterBackward([weak = weak_from_this()] {
      if (const std::shared_ptr<Scheduler> scheduler = weak.lock()) scheduler->Settle();
    });
  }
  CloseAfter(call->end);
  if (on_progress_) on_progress_(call->end);
  Pin(call->unit, call->previous);
  call->open = true;
  open_.push_back(call);
}

void Scheduler::CloseAfter(int64_t tick) {
  std::erase_if(open_, [&](const std::shared_ptr<Call>& call) {
    if (call->begin <= tick) return false;
    call->open = false;
    Unpin(call->unit);
    return true;
  });
}

void Scheduler::RunBackward(const std::function<void()>& backward,
                            std::function<void(int64_t)> on_progress) {
  if (prefetched_ != kRootUnit) Settle();
  end_is_watched_ = true;
  on_progress_ = std::move(on_progress);
  const absl::Cleanup end = [this] { on_progress_ = nullptr; };
  const c10::AutogradState state = c10::AutogradState::get_tls_state();
  const absl::Cleanup restore = [&] { c10::AutogradState::set_tls_state(state); };
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  try {
    backward();
  } catch (const c10::Error& error) {
    // Making a view checks a storage's size before its lock, and LibTorch's words give no lead.
    ZEROD_REQUIRE(!absl::StrContains(error.msg(), "out of bounds for storage of size 0"),
                  "backward needs a weight that is sharded: a tensor left a unit without being in "
                  "its result, or this is a second derivative outside a GatherScope");
    throw;
  }
  Settle();
  first_uses_are_stale_ = true;
}

void Scheduler::Settle() {
  CloseAfter(kBeforeAllCalls);
  CancelPrefetch();
  end_is_watched_ = false;
}

bool Scheduler::IsSharded(int unit) const {
  return std::ranges::any_of(units_[unit], &Bucket::sharded);
}

}  // namespace zerod::internal
