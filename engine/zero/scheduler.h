// Decides when buckets are gathered and released.
//
// Catching a unit's backward: each call of a unit takes two ticks of the call clock, and leaves a
// hook on the graph nodes of its outputs. On one thread autograd runs nodes from newest to oldest,
// so when a call's hook fires, backward is done with every call that began after that one ended.
// Those are released and their gradients reduced. Nothing needs to be known about a unit's inputs.

#ifndef ZEROD_ENGINE_ZERO_SCHEDULER_H_
#define ZEROD_ENGINE_ZERO_SCHEDULER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/zero/bucket.h"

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

  // Calls `function`, which lists its outputs, with the unit's buckets unsharded.
  void Run(int unit, const std::function<void(std::vector<at::Tensor*>&)>& function);

  // Calls `backward`, and tells `on_progress` each tick after which it has nothing left to do.
  // Any other backward through the units works too, such as another engine's.
  void RunBackward(const std::function<void()>& backward, std::function<void(int64_t)> on_progress);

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
  std::optional<uint64_t> SeedFor(int64_t tick, bool replay);
  int TraceAndPredict(int unit);
  void Pin(int unit, int prefetch);
  void Unpin(int unit);
  void CancelPrefetch();
  void WatchOutputs(Call call, uint64_t first_node, const std::vector<at::Tensor*>& outputs);
  void Open(const std::shared_ptr<Call>& call);
  void CloseAfter(int64_t tick);
  bool IsSharded(int unit) const;

  std::vector<std::vector<Bucket*>> units_;
  Options options_;

  int depth_ = 0;
  bool tracing_ = false;        // The outermost call is the root's.
  std::vector<int> trace_;      // The sharded units that it has run so far.
  std::vector<int> predicted_;  // The last trace.
  int prefetched_ = kNone;
  int last_watched_ = kNone;
  bool first_uses_are_stale_ = true;
  std::map<int64_t, uint64_t> seeds_to_replay_;  // By tick.

  std::vector<std::shared_ptr<Call>> open_;  // Pinned for backward.
  bool end_is_watched_ = false;              // Something will Settle() when this backward ends.
  std::function<void(int64_t)> on_progress_;
};

}  // namespace zerod::internal

#endif  // ZEROD_ENGINE_ZERO_SCHEDULER_H_
