// Which parameters share a flat buffer, and what a rank holds of each. The engine follows this
// plan, and the memory estimate counts it.

#ifndef ZEROD_CORE_BUCKET_PLAN_H_
#define ZEROD_CORE_BUCKET_PLAN_H_

#include <compare>
#include <cstdint>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "core/config/config.h"

namespace zerod {

// The unit of the parameters that are in no other.
inline constexpr int kRootUnit = 0;

struct BucketMember {
  int64_t numel = 0;
  std::set<int> units;  // Those that use the parameter.
  bool trained = false;
  bool is_matrix = false;  // Or of more dimensions.
  // These two apply only to a frozen matrix.
  bool fits_16_bits = false;  // So it is held in them, even if the engine computes in fp32.
  bool quantizable = false;   // See IsBaseLayer().
};

// Whether `quantize` applies to the linear layer whose weight has this name.
bool IsBaseLayer(std::string_view name);

struct BucketKind {
  bool trained = false;
  bool sharded = false;     // The weights are, so they are gathered for each use.
  bool persistent = false;  // At stage 3: all parameters that are too small to shard.
  bool offloaded = false;   // The weights' shard is in host memory, or
  bool on_disk = false;     // on disk.
  bool in_group = false;    // That shard is the shard group's part, which the replicas all hold.
  bool narrow = false;      // In 16 bits, in an engine of fp32.
  bool quantized = false;   // Held and sent in NF4, and widened for each use.
  // The weights are held in fp32 beside the optimizer, and so are the master weights too. A sharded
  // bucket's are then rounded by each gather.
  bool weights_are_master = false;

  auto operator<=>(const BucketKind&) const = default;
};

struct PlannedBucket {
  BucketKind kind;
  std::vector<size_t> members;  // By index: the matrices in order, and then the rest.
  std::set<int> units;
};

std::vector<PlannedBucket> PlanBuckets(std::span<const BucketMember> members,
                                       const TrainConfig& config);

// Whether gradients go to their owners after each micro-step. Otherwise each rank sums all of them
// until the step's last.
inline bool ReducesEachMicroStep(const TrainConfig& config) {
  return config.reproducible || config.zero.stage >= 2;
}

// Whether a shard group first adds up its own gradients, for the whole step. That changes the order
// of the sum.
inline bool ReducesInGroups(const TrainConfig& config) {
  return config.zero.shard_size > 0 && !config.reproducible;
}

}  // namespace zerod

#endif  // ZEROD_CORE_BUCKET_PLAN_H_
