#include "engine/zero/gradient_exchange.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "core/chunk_sizes.h"
#include "engine/kernels/kernels.h"

namespace zerod {
namespace {

// The usual bucket goes in one piece, so that all of it overlaps the next one's backward.
int64_t LargestTile(std::vector<Bucket*> buckets, Range (Bucket::*part)() const) {
  const auto size = [part](const Bucket* bucket) { return (bucket->*part)().size(); };
  std::ranges::sort(buckets, {}, size);
  return std::max(kReductionTile, size(buckets[buckets.size() / 2]));
}

// At least one, of whole blocks and nearly equal, so that they take turns with one buffer.
std::vector<Range> Tiles(Range shard, int64_t largest) {
  const int64_t blocks = shard.size() / kBlock;
  const int64_t count = std::max<int64_t>(1, DivideUp(shard.size(), largest));
  std::vector<Range> tiles(count);
  for (int64_t i = 0; i < count; ++i) {
    tiles[i] = {shard.begin + blocks * i / count * kBlock,
                shard.begin + blocks * (i + 1) / count * kBlock};
  }
  return tiles;
}

}  // namespace

GradientExchange::GradientExchange(Resources& resources, const std::vector<Bucket*>& buckets,
                                   Group group, Range (Bucket::*part)() const, bool may_scatter)
    : resources_(resources),
      group_(std::move(group)),
      by_rank_(group_.size()),
      may_scatter_(may_scatter && resources.communicator.has_reduce_scatter()),
      scatters_(may_scatter_) {
  std::iota(by_rank_.begin(), by_rank_.end(), 0);
  std::ranges::sort(by_rank_, {}, [this](int place) { return group_[place]; });
  const int64_t largest = LargestTile(buckets, part);
  int64_t tiles = 0;
  for (const Bucket* bucket : buckets) {
    Route& route = routes_[bucket];
    route = {Tiles((bucket->*part)(), largest), tiles};
    tiles += std::ssize(route.tiles);
  }
  faults_ = at::zeros(tiles, at::device(resources.communicator.device()).dtype(at::kLong));
}

void GradientExchange::Start(const Bucket& bucket, const at::Tensor& gradients, int ranks,
                             const FlatArray& sum, bool overwrite) {
  Communicator& communicator = resources_.communicator;
  Streams& streams = resources_.streams;
  const int rank = communicator.rank();
  const int own = PlaceIn(group_, rank);
  const int64_t others = std::ssize(group_) - 1;
  const std::string label = "reduce the gradients of " + bucket.name();
  Route& route = routes_.at(&bucket);
  const Range shard{route.tiles.front().begin, route.tiles.back().end};
  const at::Tensor shards = gradients.view({others + 1, shard.size()});

  // First, so that the last bucket is added while this one is still being computed.
  Finish();
  streams.Await(Stream::kReduce, streams.Record(Stream::kCompute));
  const c10::OptionalStreamGuard on_reduce = streams.Use(Stream::kReduce);
  for (int64_t i = 0; i < std::ssize(route.tiles); ++i) {
    Finish();
    const Range tile = route.tiles[i];
    const at::Tensor rows = shards.narrow(1, tile.begin - shard.begin, tile.size());
    Reduction reduction{&route, Slice(sum, shard, tile), {}, overwrite};
    if (!overwrite) reduction.sum.Prefetch();
    if (scatters_) {
      // A ring rounds its sum at each rank: in bf16, that is an error of 0.9% over 64 of them.
      const at::Tensor terms =
          resources_.device.Borrow(rows.numel(), at::kFloat, {Stream::kReduce, Stream::kReduce})
              .view(rows.sizes());
      rank < ranks ? terms.copy_(rows) : terms.zero_();
      reduction.terms = {terms[rank]};
      reduction.collective = communicator.ReduceScatter(label, terms);
    } else {
      const at::Tensor received = resources_.device
                                      .Borrow(tile.size() * others, gradients.scalar_type(),
                                              {Stream::kReduce, Stream::kReduce})
                                      .view({others, tile.size()});
      for (const int place : by_rank_) {
        if (group_[place] >= ranks) break;
        reduction.terms.push_back(place == own ? rows[own]
                                               : received[place - (place > own ? 1 : 0)]);
      }
      reduction.fault = faults_.narrow(0, route.first_fault + i, 1);
      reduction.collective = communicator.AllToAll(label, rows, received, group_);
    }
    in_flight_ = std::move(reduction);
  }
}

void GradientExchange::Finish() {
  if (!in_flight_) return;
  const c10::OptionalStreamGuard on_reduce = resources_.streams.Use(Stream::kReduce);
  Reduction reduction = *std::exchange(in_flight_, std::nullopt);
  reduction.collective.Wait();
  if (reduction.sum.on_disk() || reduction.sum.device() != faults_.device())
    return AddToOffloaded(reduction);
  if (!reduction.terms.empty()) {
    kernels::AddInOrder(reduction.sum.memory(), reduction.terms, reduction.overwrite,
                        reduction.fault);
  } else if (reduction.overwrite) {
    reduction.sum.memory().zero_();  // The whole group is idle.
  }
  reduction.route->summed = resources_.streams.Record(Stream::kReduce);
}

void GradientExchange::AddToOffloaded(const Reduction& reduction) {
  Streams& streams = resources_.streams;
  const at::Tensor staged = resources_.device.Borrow(
      reduction.sum.numel(), at::kFloat,
      {reduction.overwrite ? Stream::kReduce : Stream::kCopy, Stream::kCopy});
  const auto copy = [&](const FlatArray& to, const FlatArray& from) {
    const c10::OptionalStreamGuard on_copy = streams.Use(Stream::kCopy);
    if (reduction.sum.on_disk()) {
      to.CopyFrom(from);
    } else {
      to.memory().copy_(from.memory(), /*non_blocking=*/true);
    }
    return streams.Record(Stream::kCopy);
  };
  if (!reduction.overwrite) streams.Await(Stream::kReduce, copy(staged, reduction.sum));
  kernels::AddInOrder(staged, reduction.terms, reduction.overwrite, reduction.fault);
  streams.Await(Stream::kCopy, streams.Record(Stream::kReduce));
  reduction.route->summed = copy(reduction.sum, staged);
}

void GradientExchange::Share(const std::vector<std::pair<const Bucket*, at::Tensor>>& sums) {
  const c10::OptionalStreamGuard on_reduce = resources_.streams.Use(Stream::kReduce);
  std::vector<Collective> gathers;
  gathers.reserve(sums.size());
  for (const auto& [bucket, sum] : sums) {
    const std::string label = "share the gradients of " + bucket->name();
    resources_.communicator
        .AllGather(label, Slice(sum, bucket->owned(), bucket->group_shard()), resources_.replicas)
        .Wait();
    gathers.push_back(resources_.communicator.AllGather(label, sum, resources_.shard_group));
  }
  for (Collective& gather : gathers) gather.Wait();
  const Event shared = resources_.streams.Record(Stream::kReduce);
  for (const auto& [bucket, sum] : sums) routes_.at(bucket).summed = shared;
}

std::optional<GradientFault> GradientExchange::FindFault(const Bucket& bucket,
                                                         const at::Tensor& faults) const {
  const Route& route = routes_.at(&bucket);
  const int64_t* fault = faults.const_data_ptr<int64_t>() + route.first_fault;
  for (const Range tile : route.tiles) {
    if (const std::optional<kernels::NonFinite> bad = kernels::ReadFault(*fault++)) {
      return GradientFault{group_[by_rank_[bad->source]], bucket.NameAt(tile.begin + bad->index)};
    }
  }
  return std::nullopt;
}

void GradientExchange::EndStep(bool overflowed) {
  faults_.zero_();
  scatters_ = may_scatter_ && !overflowed;
}

}  // namespace zerod
