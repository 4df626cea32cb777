// Copies a rank's shard of the state to its worker's memory and a partner's, behind the training.

#ifndef ZEROD_WORKER_RANK_JOB_REPLICATOR_H_
#define ZEROD_WORKER_RANK_JOB_REPLICATOR_H_

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "engine/zero/engine_state.h"
#include "worker/rank/link/coordinator_link.h"
#include "worker/replicas/replica_client.h"

namespace zerod {

class Replicator {
 public:
  // Collective. `view` is like those that it will copy.
  Replicator(CoordinatorLink& link, const World& world, const StateView& view);

  // Just before `step` is reported. With a fixed interval it waits for the last replica, so that no
  // more steps than that are ever at risk.
  ReplicaOffer Offer(int64_t step);
  // Collective. `on_whole` is called on another thread.
  void Start(EngineState& state, SaveRequest request, std::function<void()> on_whole);
  // Until the coordinator has heard from every rank.
  void Await();
  // The training has waited so long for a copy.
  void AddStall(absl::Duration stall) { cost_ += stall; }

 private:
  struct Outcome {
    bool whole = false;
    absl::Duration busy;
  };

  std::string FindObstacle() const;
  absl::StatusOr<ReplicaShard> Distribute(StateSave& save);

  CoordinatorLink& link_;
  const RankAssignment& assignment_;
  const bool on_cpu_;
  ReplicaShard own_;
  std::vector<ReplicaClient> holders_;
  int64_t host_bytes_ = 0;  // That replicas take on this host.
  int64_t ranks_on_host_ = 1;
  std::optional<std::string> obstacle_;  // Once it is known. Empty: none.

  // One has the newest whole replica, and the next goes to the other.
  Descriptor memory_[2];
  int slot_ = 0;
  // Of the latest replica. Before the first, they are of the generation's start, and a guess.
  int64_t step_;
  absl::Duration started_;
  absl::Duration cost_;
  absl::Duration not_before_;  // After a failure.
  std::unique_ptr<StateSave> save_;
  std::future<Outcome> outcome_;  // Last, so that it is joined first.
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_REPLICATOR_H_
