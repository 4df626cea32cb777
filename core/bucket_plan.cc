#include "core/bucket_plan.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/match.h"

namespace zerod {
namespace {

BucketKind KindOf(const BucketMember& member, const TrainConfig& config) {
  const ZeroConfig& zero = config.zero;
  BucketKind kind{.trained = member.trained};
  const bool is_frozen_matrix = member.is_matrix && !member.trained;
  kind.narrow = is_frozen_matrix && member.fits_16_bits && config.precision == Precision::kFp32;
  kind.quantized = is_frozen_matrix && member.quantizable && config.quantize;
  kind.sharded = zero.stage == 3 && (member.numel > zero.persistence_threshold || kind.quantized);
  kind.persistent = zero.stage == 3 && !kind.sharded;
  kind.offloaded = kind.sharded && zero.offload_param;
  kind.on_disk = kind.offloaded && !zero.param_path.empty();
  kind.in_group = kind.sharded && !kind.offloaded && zero.shard_size > 0;
  const bool can_be_fp32 =
      config.precision == Precision::kFp32 || (kind.sharded && !kind.offloaded && !kind.in_group);
  kind.weights_are_master = kind.trained && can_be_fp32 &&
                            kind.offloaded == zero.offload_optimizer &&
                            kind.on_disk == !zero.optimizer_path.empty();
  return kind;
}

}  // namespace

bool IsBaseLayer(std::string_view name) {
  return !absl::StrContains(name, "lm_head") && !absl::StrContains(name, "lora_");
}

std::vector<PlannedBucket> PlanBuckets(std::span<const BucketMember> members,
                                       const TrainConfig& config) {
  std::map<std::pair<std::set<int>, BucketKind>, PlannedBucket> alike;
  for (size_t i = 0; i < members.size(); ++i) {
    const BucketKind kind = KindOf(members[i], config);
    // Persistent parameters are small, so the whole model's share a bucket.
    PlannedBucket& bucket = alike[{kind.persistent ? std::set<int>() : members[i].units, kind}];
    bucket.kind = kind;
    bucket.members.push_back(i);
    bucket.units.insert(members[i].units.begin(), members[i].units.end());
  }
  std::vector<PlannedBucket> buckets;
  buckets.reserve(alike.size());
  for (auto& [key, bucket] : alike) {
    // Neighbouring matrices can be one in a product, and what decays alike is one in an update.
    std::ranges::stable_partition(bucket.members, [&](size_t i) { return members[i].is_matrix; });
    buckets.push_back(std::move(bucket));
  }
  return buckets;
}

}  // namespace zerod
