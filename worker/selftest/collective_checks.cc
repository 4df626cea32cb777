// Each collective, on a few elements and then on enough to time it.

#include <ATen/ATen.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "absl/time/clock.h"
#include "engine/comm/communicator.h"
#include "engine/device/device.h"
#include "worker/selftest/check.h"

namespace zerod::selftest {
namespace {

// One collective on a [ranks, length] tensor of fp32.
struct Trial {
  std::function<void()> prepare;  // Makes `actual` wrong.
  std::function<void()> run;
  at::Tensor actual;
  at::Tensor expected;
  int64_t rows_received = 0;  // By a rank, at most.
};

class Collectives {
 public:
  explicit Collectives(const World& world)
      : world_(world), link_(world.communicator()), rank_(world.rank()), size_(world.size()) {}

  void Verify(Trial (Collectives::*make)(int64_t) const, Findings& findings) const {
    const int64_t most = (world_.device().is_cpu() ? 16 << 20 : 128 << 20) / 4 / size_;
    for (const int64_t length : {int64_t{1}, int64_t{1001}, most}) {
      findings.SetCase(c10::str(length, " elements a rank"));
      const Trial trial = (this->*make)(length);
      absl::Duration best = absl::InfiniteDuration();
      for (int tries = 0; tries < 3; ++tries) {
        trial.prepare();
        Synchronize(world_.device());
        world_.Barrier();
        const absl::Time start = absl::Now();
        trial.run();
        Synchronize(world_.device());
        world_.Barrier();
        best = std::clamp(absl::Now() - start, absl::Nanoseconds(1), best);
        findings.Equal("the result", trial.actual, trial.expected);
      }
      const auto bytes = static_cast<double>(4 * length * trial.rows_received);
      if (length == most) findings.Measure("GB/s", bytes / absl::ToDoubleNanoseconds(best));
    }
  }

  Trial AllGather(int64_t length) const {
    const at::Tensor whole = Buffer(length);
    const at::Tensor expected = Pattern(0, length);
    return {[=, this] { whole.fill_(-1)[rank_].copy_(expected[rank_]); },
            [=, this] { link_.AllGather("all-gather", whole).Wait(); }, whole, expected, size_ - 1};
  }

  Trial AllToAll(int64_t length) const {
    const at::Tensor rows = Buffer(length).copy_(Pattern(rank_, length));
    const at::Tensor received = at::empty({size_ - 1, length}, rows.options());
    std::vector<at::Tensor> expected;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) expected.push_back(Pattern(peer, length)[rank_].clone());
    }
    return {[=] { received.fill_(-1); },
            [=, this] { link_.AllToAll("exchange", rows, received).Wait(); }, received,
            at::stack(expected), size_ - 1};
  }

  Trial Broadcast(int64_t length) const {
    const int root = size_ - 1;
    const at::Tensor whole = Buffer(length);
    return {[=, this] { whole.copy_(Pattern(rank_, length)); },
            [=, this] { link_.Broadcast("broadcast", whole, root).Wait(); }, whole,
            Pattern(root, length), size_};
  }

  Trial AllReduce(int64_t length) const {
    const at::Tensor whole = Buffer(length);
    return {[=, this] { whole.copy_(Pattern(rank_, length)); },
            [=, this] { world_.AllReduce(whole); }, whole, SumOfPatterns(length),
            int64_t{2} * (size_ - 1)};
  }

  Trial ReduceScatter(int64_t length) const {
    const at::Tensor whole = Buffer(length);
    return {[=, this] { whole.copy_(Pattern(rank_, length)); },
            [=, this] { link_.ReduceScatter("reduce-scatter", whole).Wait(); }, whole[rank_],
            SumOfPatterns(length)[rank_], size_ - 1};
  }

 private:
  // Of the kind that the engine sends from.
  at::Tensor Buffer(int64_t length) const {
    const at::Tensor bytes = link_.AllocateForSending(4 * length * size_);
    return bytes.defined() ? bytes.view(at::kFloat).view({size_, length})
                           : at::empty({size_, length}, at::device(world_.device()));
  }

  // Whole numbers that tell the rank and the place, and whose sums are exact.
  at::Tensor Pattern(int rank, int64_t length) const {
    const at::Tensor places =
        at::arange(size_ * length, at::device(world_.device()).dtype(at::kInt));
    return places.add_(1009 * rank).remainder_(65521).to(at::kFloat).view({size_, length});
  }

  at::Tensor SumOfPatterns(int64_t length) const {
    at::Tensor sum = Pattern(0, length);
    for (int rank = 1; rank < size_; ++rank) sum += Pattern(rank, length);
    return sum;
  }

  const World& world_;
  Communicator& link_;
  int rank_;
  int size_;
};

}  // namespace

std::vector<Check> CollectiveChecks(const World& world) {
  const auto with = [&world](auto make) {
    return [world, make](Findings& findings) { Collectives(world).Verify(make, findings); };
  };
  std::vector<Check> checks = {{"all-gather", with(&Collectives::AllGather)},
                               {"all-to-all", with(&Collectives::AllToAll)},
                               {"broadcast", with(&Collectives::Broadcast)},
                               {"all-reduce", with(&Collectives::AllReduce)}};
  if (world.communicator().has_reduce_scatter()) {
    checks.push_back({"reduce-scatter", with(&Collectives::ReduceScatter)});
  }
  return checks;
}

}  // namespace zerod::selftest
