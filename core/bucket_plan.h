// Which parameters share a flat buffer, and what a rank holds of each. The engine follows this
// plan, and the memory estimate counts it.

#ifndef ZEROD_CORE_BUCKET_PLAN_H_
#define ZEROD_CORE_BUCKET_PLAN_H_

#include <compare>
#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "core/config/config.h"

namespace zerod {

// The unit of the parameters that are in no other.
inline constexpr int kRootUnit = 0;

struct BucketMember {
  int64_t numel = 0;
  std::set<int> units;  // Those that use the parameter.
  bool trained = false;
};

struct BucketKind {
  bool trained = false;
  bool sharded = false;     // The weights are, so they are gathered for each use.
  bool persistent = false;  // At stage 3: all parameters that are too small to shard.
  bool offloaded = false;   // The weights' shard is in host memory.
  // The weights are held in fp32 beside the optimizer, and so are the master weights too. A sharded
  // bucket's are then rounded by each gather.
  bool weights_are_master = false;

  auto operator<=>(const BucketKind&) const = default;
};

struct PlannedBucket {
  BucketKind kind;
  std::vector<size_t> members;  // By index, in order.
  std::set<int> units;
};

std::vector<PlannedBucket> PlanBuckets(std::span<const BucketMember> members,
                                       const TrainConfig& config);

// Whether gradients go to their owners after each micro-step. Otherwise each rank sums all of them
// until the step's last.
inline bool ReducesEachMicroStep(const TrainConfig& config) {
  return config.reproducible || config.zero.stage >= 2;
}

}  // namespace zerod

#endif  // ZEROD_CORE_BUCKET_PLAN_H_
