// Where the copies of a replica go, and what they take.

#ifndef ZEROD_CORE_REPLICA_PLAN_H_
#define ZEROD_CORE_REPLICA_PLAN_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace zerod {

// For JobSpec::replicate_every, besides a number of steps.
inline constexpr int64_t kReplicateOff = 0;
inline constexpr int64_t kReplicateAuto = -1;

// `auto` spends at most this share of the time on replicas, and of a host's spare memory.
inline constexpr double kAutoTimeShare = 0.03;
inline constexpr double kAutoMemoryShare = 0.5;

// For each rank, the one whose worker holds the second copy of its shard. That is on the next host,
// or with a single host it is the next rank.
std::vector<int> ChoosePartners(std::span<const std::string> hosts);

// What `host` needs for shards of these sizes. It has the newest whole replica and the one that is
// being made, and its workers share the memory of a shard that two of them hold.
int64_t ReplicaBytesOn(const std::string& host, std::span<const std::string> hosts,
                       std::span<const int64_t> shard_bytes);

}  // namespace zerod

#endif  // ZEROD_CORE_REPLICA_PLAN_H_
