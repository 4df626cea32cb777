// Decides when buckets are gathered and released.
//
// Catching a unit's backward: each call of a unit takes two ticks of the call clock, and leaves a
// hook on the graph nodes of its outputs. On one thread autograd runs nodes from newest to oldest,
// so when a call's hook fires, backward is done with every call that began after that one ended.
// Those are released and their gradients reduced. Nothing needs to be known about a unit's inputs.
//
// A reentrant checkpoint builds its graph only when backward reaches it. Its calls then get the
// ticks that they had the first time, which are found by the number of the checkpoint's own node.

#ifndef ZEROD_ENGINE_ZERO_SCHEDULER_H_
#define ZEROD_ENGINE_ZERO_SCHEDULER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/zero/bucket.h"
#include "engine/zero/call_context.h"

namespace zerod::internal {

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  struct Options {
    bool prefetch = true;
    bool save_on_host = false;
    at::Device device = at::kCPU;
    Timeline* timeline = nullptr;
    std::vector<std::string> unit_names;
    // The seed for the next outermost call. Without it, random numbers are left alone.
    std::function<uint64_t()> next_seed;
  };

  Scheduler(std::vector<std::vector<Bucket*>> unit_buckets, Options options);

  // One call of a unit, whose buckets are unsharded for as long as this lives. Visits nest.
  class Visit {
   public:
    Visit(Scheduler& scheduler, int unit);
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

    // Unless the call has failed. An output that views sharded weights is replaced by a copy.
    void Finish(const std::vector<at::Tensor*>& outputs);

   private:
    Scheduler& scheduler_;
    const int unit_;
    const bool replay_;  // A call during a backward is a recomputation's second run.
    const bool outermost_;
    const Timeline::Span span_;
    const CallContext outer_ = call_context;
    const bool autocast_cache_;
    bool rewound_ = false;
    int64_t begin_ = 0;
    uint64_t first_node_ = 0;
    std::optional<BorrowedGenerator> generator_;
  };

  // Until EndBackward(), `on_progress` is told each tick after which backward has nothing left to
  // do. Any other backward through the units works too, such as another engine's.
  void BeginBackward(std::function<void(int64_t)> on_progress);
  void EndBackward();

  // Releases what a call that threw has left gathered.
  void Settle();

 private:
  static constexpr int kNone = -1;

  struct Call {
    int unit;
    int64_t begin;
    int64_t end;
    int previous;  // The unit that backward will likely reach next.
    bool open = false;
  };

  void BeginOutermost(int unit);
  bool Rewind();
  std::optional<uint64_t> SeedFor(int64_t tick, bool replay);
  int TraceAndPredict(int unit);
  void Pin(int unit, int prefetch);
  void Unpin(int unit);
  void Release(int& unit);
  void WatchOutputs(Call call, uint64_t first_node, const std::vector<at::Tensor*>& outputs);
  void Open(const std::shared_ptr<Call>& call);
  void CloseAfter(int64_t tick);
  bool IsSharded(int unit) const;
  bool ViewsShardedWeights(const at::Tensor& output) const;

  std::vector<std::vector<Bucket*>> units_;
  Options options_;
  std::set<const void*> sharded_storages_;  // Their StorageId().

  int depth_ = 0;
  bool tracing_ = false;        // The outermost call is the root's.
  std::vector<int> trace_;      // The sharded units that it has run so far.
  std::vector<int> predicted_;  // The last trace.
  int prefetched_ = kNone;
  int kept_ = kNone;  // A forward's last unit, whose buffers wait for backward.
  int last_watched_ = kNone;
  bool first_uses_are_stale_ = true;
  std::map<int64_t, uint64_t> seeds_to_replay_;  // By tick.
  // The clock before a call in a reentrant checkpoint, by the number of the next node at that time.
  std::map<uint64_t, int64_t> checkpoint_clocks_;
  std::optional<uint64_t> replayed_node_;
  int64_t replay_clock_ = 0;  // After that node's latest call.

  std::vector<std::shared_ptr<Call>> open_;  // Pinned for backward.
  bool end_is_watched_ = false;              // Something will Settle() when this backward ends.
  std::function<void(int64_t)> on_progress_;
};

}  // namespace zerod::internal

#endif  // ZEROD_ENGINE_ZERO_SCHEDULER_H_
