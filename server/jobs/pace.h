// A running job's speed, and its stragglers.

#ifndef ZEROD_SERVER_JOBS_PACE_H_
#define ZEROD_SERVER_JOBS_PACE_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

// How fast a generation goes, and which rank holds it up. A restart loses it.
class Pace {
 public:
  struct Straggler {
    std::optional<int> rank;  // None if all are equally far.
    std::string what;         // Continues a sentence about the rank, or else about all of them.
  };

  explicit Pace(int ranks = 0) : ranks_(ranks) {}

  void OnHeartbeat(int rank, int64_t collective, std::string_view label, int64_t work);
  void OnReport(int rank, const v1::RankUsage& usage, size_t micro_batches);
  void OnStep(double seconds, int64_t tokens);
  void Tick(absl::Duration listened) { still_ += listened; }

  // Over the latest steps. 0 before the first.
  double seconds_per_step() const;
  double tokens_per_second() const;
  // Since any rank began a collective, did other work or reported.
  absl::Duration still() const { return still_; }
  // Leaves `worker` empty.
  v1::RankStatus StatusOf(int rank) const;

  // Of those that have not reported, the rank that is furthest behind.
  Straggler FurthestBehind() const;
  // The rank that steadily takes much longer than the others, for a step and for a micro-batch.
  std::optional<Straggler> Slowest() const;

 private:
  struct Rank {
    v1::RankUsage usage;
    int64_t collective = 0;
    std::string label;
    int64_t work = 0;
    bool reported = false;
    // Moving averages of its compute. 0: it has run no micro-batch.
    double seconds_per_step = 0;
    double seconds_per_micro_batch = 0;
  };
  struct Step {
    double seconds = 0;
    int64_t tokens = 0;
  };

  std::vector<Rank> ranks_;
  std::deque<Step> window_;
  int64_t steps_ = 0;
  absl::Duration still_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_PACE_H_
