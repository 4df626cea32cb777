// Sends gradients to the members of a group, each of which adds its own part to its sum.
//
// A reduction is an all-to-all and then a sum in rank order, which is micro-batch order. An outsize
// bucket, such as an embedding, goes a tile of each shard at a time. One tile is in flight.
//
// Streams: kReduce sends and adds. An offloaded sum is made on the device too, and kCopy carries
// each tile of it to the host and back. So only a sum on disk makes the host wait for a device.

#ifndef ZEROD_ENGINE_ZERO_GRADIENT_EXCHANGE_H_
#define ZEROD_ENGINE_ZERO_GRADIENT_EXCHANGE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/step_rule.h"
#include "engine/zero/bucket.h"

namespace zerod {

class GradientExchange {
 public:
  // `part` gives what this rank adds up of a bucket. The other members' parts lie around it.
  GradientExchange(Resources& resources, const std::vector<Bucket*>& buckets, Group group,
                   Range (Bucket::*part)() const, bool may_scatter);

  // Collective. `gradients` is all the members' parts. Adds those of the ranks below `ranks` to
  // `sum`, which holds this rank's. It follows what kCompute has been given.
  void Start(const Bucket& bucket, const at::Tensor& gradients, int ranks, const FlatArray& sum,
             bool overwrite);
  void Finish();
  // Collective. For stage 0: gives each rank the others' shards of finished sums.
  void Share(const std::vector<std::pair<const Bucket*, at::Tensor>>& sums);
  // When the finished reductions of a bucket are in its sum.
  const Event& summed(const Bucket& bucket) const { return routes_.at(&bucket).summed; }

  // Where terms were not finite, on the device.
  const at::Tensor& faults() const { return faults_; }
  // The bucket's first, from a copy of faults() on the host.
  std::optional<GradientFault> FindFault(const Bucket& bucket, const at::Tensor& faults) const;
  // If not, this step's terms were added out of sight, and faults() is empty.
  bool sees_terms() const { return !scatters_; }
  void EndStep(bool overflowed);

 private:
  struct Route {
    std::vector<Range> tiles;  // Of this rank's part.
    int64_t first_fault = 0;   // `faults_` has a place for each tile.
    Event summed;
  };

  struct Reduction {
    Route* route;
    FlatArray sum;
    std::vector<at::Tensor> terms;
    bool overwrite;
    at::Tensor fault;
    Collective collective;
  };

  void AddToOffloaded(const Reduction& reduction);

  Resources& resources_;
  Group group_;
  std::vector<int> by_rank_;  // The places in `group_`.
  std::unordered_map<const Bucket*, Route> routes_;
  std::optional<Reduction> in_flight_;
  at::Tensor faults_;
  // A transport's reduce-scatter cannot say whose gradient was not finite. So after an overflow it
  // is not used, until a step has none.
  bool may_scatter_;
  bool scatters_;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_GRADIENT_EXCHANGE_H_
