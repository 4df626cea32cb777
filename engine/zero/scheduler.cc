#include "engine/zero/scheduler.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/torch_compat/autograd.h"
#include "engine/torch_compat/functorch.h"
#include "engine/torch_compat/hidden_parameter.h"
#include "engine/torch_compat/plain_ops.h"
#include "engine/zero/model_description.h"
#include "zerod/unit.h"

namespace zerod::internal {
namespace {

constexpr int64_t kBeforeAllCalls = std::numeric_limits<int64_t>::min();

// Whether backward will come to what runs now.
bool WillBeDifferentiated() { return at::GradMode::is_enabled() || InFunctionForward(); }

// For what a forward leaves for its backward, which may never come.
template <typename Key, typename Value>
void Remember(std::map<Key, Value>& memory, Key key, Value value) {
  constexpr size_t kCallsAwaitingBackward = 4096;
  if (memory.size() == kCallsAwaitingBackward) memory.erase(memory.begin());
  memory.emplace(key, value);
}

}  // namespace

void UnitBase::Bind(std::weak_ptr<Scheduler> scheduler, int index) {
  scheduler_ = std::move(scheduler);
  index_ = index;
}

void UnitBase::RunErased(const std::function<void(std::vector<at::Tensor*>&)>& function) {
  std::vector<at::Tensor*> outputs;
  const std::shared_ptr<Scheduler> scheduler = scheduler_.lock();
  if (!scheduler) return function(outputs);
  Scheduler::Visit visit(*scheduler, index_);
  function(outputs);
  visit.Finish(outputs);
}

Scheduler::Scheduler(std::vector<std::vector<Bucket*>> unit_buckets, Options options)
    : units_(std::move(unit_buckets)), options_(std::move(options)) {
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    if (IsSharded(unit)) predicted_.push_back(unit);
    for (const Bucket* bucket : units_[unit]) {
      if (bucket->transient()) sharded_storages_.insert(StorageId(bucket->storage()));
    }
  }
}

Scheduler::Visit::Visit(Scheduler& scheduler, int unit)
    : scheduler_(scheduler),
      unit_(unit),
      replay_(InBackward()),
      outermost_(scheduler.depth_ == 0),
      span_(*scheduler.options_.timeline, Timeline::Kind::kCompute,
            unit == kRootUnit ? std::string_view("forward") : scheduler.options_.unit_names[unit]),
      autocast_cache_(at::autocast::is_autocast_cache_enabled()) {
  if (outermost_ && !replay_) scheduler.BeginOutermost(unit);
  rewound_ = outermost_ && replay_ && scheduler.Rewind();
  first_node_ = NextNodeNumber();
  if (InFunctionForward()) Remember(scheduler.checkpoint_clocks_, first_node_, call_context.clock);
  begin_ = ++call_context.clock;
  if (WillBeDifferentiated() && !replay_) {
    for (Bucket* bucket : scheduler.units_[unit]) {
      bucket->first_use = std::min(bucket->first_use, begin_);
    }
  }
  if (const auto seed = outermost_ ? scheduler.SeedFor(begin_, replay_) : std::nullopt) {
    generator_.emplace(scheduler.options_.device).SetSeed(*seed);
  }

  scheduler.Pin(unit, scheduler.tracing_ && !replay_ ? scheduler.TraceAndPredict(unit) : kNone);
  ++scheduler.depth_;
  // Autocast's cache would keep unsharded copies of the weights, and serve them after an update.
  at::autocast::set_autocast_cache_enabled(false);
  call_context.save_on_host = scheduler.options_.save_on_host;
  call_context.device = scheduler.options_.device;
}

void Scheduler::Visit::Finish(const std::vector<at::Tensor*>& outputs) {
  Scheduler& scheduler = scheduler_;
  for (at::Tensor* output : outputs) {
    if (scheduler.ViewsShardedWeights(*output)) *output = output->clone();
  }
  scheduler.WatchOutputs(
      {unit_, begin_, ++call_context.clock, replay_ ? kNone : scheduler.last_watched_}, first_node_,
      outputs);

  // Its backward follows at once.
  if (rewound_ && scheduler.prefetched_ == kNone) scheduler.prefetched_ = unit_;
  if (!scheduler.tracing_ || replay_) return;
  if (!outermost_) {
    const bool is_last = scheduler.trace_ == scheduler.predicted_ && !scheduler.trace_.empty() &&
                         scheduler.trace_.back() == unit_;
    if (is_last && scheduler.options_.prefetch && at::GradMode::is_enabled())
      scheduler.kept_ = unit_;
    return;
  }
  scheduler.predicted_ = scheduler.trace_;
  scheduler.Release(scheduler.prefetched_);
  // Backward begins in the root, so unless that is the whole model, its buffer waits for it.
  if (at::GradMode::is_enabled() && scheduler.units_.size() > 1) scheduler.prefetched_ = kRootUnit;
}

Scheduler::Visit::~Visit() {
  at::autocast::set_autocast_cache_enabled(autocast_cache_);
  call_context.save_on_host = outer_.save_on_host;
  call_context.device = outer_.device;
  if (rewound_) scheduler_.replay_clock_ = std::exchange(call_context.clock, outer_.clock);
  --scheduler_.depth_;
  scheduler_.Unpin(unit_);
}

// A checkpoint's node is made just before its first run.
bool Scheduler::Rewind() {
  const std::optional<uint64_t> node = RunningNodeNumber();
  const auto first_run = node ? checkpoint_clocks_.upper_bound(*node) : checkpoint_clocks_.end();
  if (first_run == checkpoint_clocks_.end()) return false;
  if (std::exchange(replayed_node_, node) != node) replay_clock_ = first_run->second;
  call_context.clock = replay_clock_;
  return true;
}

bool Scheduler::ViewsShardedWeights(const at::Tensor& output) const {
  const at::Tensor tensor = UnwrapTransforms(output).back();
  return tensor.has_storage() && sharded_storages_.contains(StorageId(tensor.storage()));
}

void Scheduler::BeginOutermost(int unit) {
  Settle();
  tracing_ = unit == kRootUnit;
  trace_.clear();
  if (tracing_) last_watched_ = kNone;
  // Not at the end of a backward, since another may follow for a forward that has already run.
  if (WillBeDifferentiated() && std::exchange(first_uses_are_stale_, false)) {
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
  if (call_context.will_be_recomputed || InFunctionForward()) {
    Remember(seeds_to_replay_, tick, seed);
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
  if (kept_ == unit) kept_ = kNone;
  if (!was_whole && unit != kRootUnit) Release(kept_);
  if (!was_whole && prefetched_ != unit) Release(prefetched_);
  for (Bucket* bucket : units_[unit]) bucket->Prefetch();
  for (Bucket* bucket : units_[unit]) bucket->Pin();
  if (prefetched_ == unit) prefetched_ = kNone;

  if (!options_.prefetch || prefetch == kNone || prefetched_ != kNone) return;
  if (std::ranges::any_of(open_, [&](const auto& call) { return call->unit == prefetch; })) return;
  prefetched_ = prefetch;
  for (Bucket* bucket : units_[prefetch]) bucket->Prefetch();
}

void Scheduler::Unpin(int unit) {
  for (Bucket* bucket : units_[unit]) bucket->Unpin(unit == prefetched_ || unit == kept_);
}

void Scheduler::Release(int& unit) {
  if (unit == kNone) return;
  for (Bucket* bucket : units_[std::exchange(unit, kNone)]) bucket->CancelPrefetch();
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

void Scheduler::BeginBackward(std::function<void(int64_t)> on_progress) {
  if (prefetched_ != kRootUnit) Settle();
  end_is_watched_ = true;
  on_progress_ = std::move(on_progress);
}

void Scheduler::EndBackward() {
  on_progress_ = nullptr;
  Settle();
  first_uses_are_stale_ = true;
}

void Scheduler::Settle() {
  CloseAfter(kBeforeAllCalls);
  Release(prefetched_);
  Release(kept_);
  end_is_watched_ = false;
  replayed_node_.reset();
}

bool Scheduler::IsSharded(int unit) const {
  return std::ranges::any_of(units_[unit], &Bucket::sharded);
}

}  // namespace zerod::internal
