// The ranks as a grid, for hybrid sharding. Neighbouring ranks, which share a host, are a shard
// group: together they hold the weights. Those in the same place of each group are replicas, and
// only they talk across hosts.
//
// Replicas divide their part among themselves again, so each element still has one owner in the
// world, who alone keeps its optimizer state.

#ifndef ZEROD_CORE_MESH_H_
#define ZEROD_CORE_MESH_H_

#include <algorithm>
#include <vector>

namespace zerod {

// Ranks, in the order of their parts of a buffer.
using Group = std::vector<int>;

inline int PlaceIn(const Group& group, int rank) {
  return static_cast<int>(std::ranges::find(group, rank) - group.begin());
}

class Mesh {
 public:
  // `shard_size` divides `ranks`. 0 makes them all one shard group.
  Mesh(int ranks, int shard_size)
      : shard_size_(shard_size == 0 ? ranks : shard_size), replicas_(ranks / shard_size_) {}

  bool hybrid() const { return replicas_ > 1; }

  // Which of a buffer's equal shards `rank` owns. Replicas own neighbouring ones.
  int ShardOf(int rank) const { return rank % shard_size_ * replicas_ + rank / shard_size_; }

  Group ShardGroup(int rank) const { return Spaced(rank - rank % shard_size_, 1, shard_size_); }
  Group Replicas(int rank) const { return Spaced(rank % shard_size_, shard_size_, replicas_); }
  Group Owners() const {
    Group owners(static_cast<size_t>(shard_size_) * replicas_);
    for (int rank = 0; rank < shard_size_ * replicas_; ++rank) owners[ShardOf(rank)] = rank;
    return owners;
  }

 private:
  static Group Spaced(int first, int step, int count) {
    Group group(count);
    for (int i = 0; i < count; ++i) group[i] = first + i * step;
    return group;
  }

  int shard_size_;
  int replicas_;
};

}  // namespace zerod

#endif  // ZEROD_CORE_MESH_H_
