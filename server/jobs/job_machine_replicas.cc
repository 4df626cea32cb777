// Which step the workers have in their memory. docs/failures.md describes replicas.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "server/jobs/input_check.h"
#include "server/jobs/job_machine.h"
#include "server/jobs/limits.h"

namespace zerod {

std::optional<v1::ReplicaOffer> JobMachine::CommonOffer(JobChange& change) const {
  if (!replicates()) return std::nullopt;
  v1::ReplicaOffer common;
  common.set_due(true);
  for (const Rank& rank : ranks_) {
    const std::string obstacle = rank.offer ? rank.offer->obstacle().substr(0, kMaxMessageBytes)
                                            : "the rank program is too old for them";
    if (obstacle.empty()) {
      common.set_due(common.due() && rank.offer.value().due());
      continue;
    }
    if (status().replica_trouble().empty() && replicate_every_ != kReplicateAuto) {
      AddEvent(change, v1::JOB_EVENT_KIND_WARNING, step(),
               "the job makes no replicas: " + obstacle);
    }
    change.status.set_replica_trouble(obstacle);
    return std::nullopt;
  }
  return common;
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Replicated(const v1::ReportReplicaRequest& request,
                                                           const v1::StepRecord& record) {
  const v1::RankId& id = request.rank();
  const int64_t step = request.step();
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  if (record.generation() != id.generation() || !record.orders().replicate()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "generation ", id.generation(), " had no instruction to replicate at step ", step));
  }
  const v1::ReplicaShard& shard = request.shard();
  if (shard.partner() < 0 || shard.partner() >= std::ssize(ranks_)) {
    return absl::InvalidArgumentError(absl::StrCat("there is no partner ", shard.partner()));
  }
  ZEROD_RETURN_IF_ERROR(CheckName("the store's address", shard.store() + shard.host()));
  if (step <= status().replicated_step()) return Outcome();
  if (std::exchange(ranks_[id.rank()].copy, request).step() != step) ++copies_;
  const auto is_of_step = [step](const Rank& rank) { return rank.copy.step() == step; };
  if (copies_ < ranks_.size() || !std::ranges::all_of(ranks_, is_of_step)) return Outcome();

  JobChange change{.status = status()};
  v1::JobStatus& next = change.status;
  next.set_replicated_step(step);
  next.set_replica_interval(step - status().replicated_step());
  v1::Replica replica;
  replica.set_generation(id.generation());
  *replica.mutable_step_state() = record.decision().next();
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    const v1::ReportReplicaRequest& copy = ranks_[rank].copy;
    if (!copy.failure().empty()) {
      next.set_replica_trouble(absl::StrCat(
          "step ", step,
          " was not replicated: ", Blame(rank, copy.failure().substr(0, kMaxMessageBytes))));
      if (status().replica_trouble().empty())
        AddEvent(change, v1::JOB_EVENT_KIND_WARNING, step, next.replica_trouble());
      if (record.orders().stop()) next.clear_stop_step();
      return Outcome(std::move(change));
    }
    *(*replica.add_shards() = copy.shard()).mutable_worker() = status().members(rank);
  }
  next.clear_replica_trouble();
  if (step > status().checkpoint_step()) *next.mutable_replica() = std::move(replica);
  if (next.has_fault()) next.mutable_fault()->clear_since_checkpoint();
  return Outcome(std::move(change));
}

JobMachine::Outcome JobMachine::HolderLost(const v1::WorkerId& worker, std::string_view how) const {
  const auto& shards = status().replica().shards();
  const auto held = std::ranges::find_if(shards, [&](const v1::ReplicaShard& shard) {
    return shard.worker().name() == worker.name() &&
           shard.worker().incarnation() == worker.incarnation();
  });
  if (held == shards.end() || held->worker_lost()) return std::nullopt;
  JobChange change{.status = status()};
  v1::Replica& replica = *change.status.mutable_replica();
  replica.mutable_shards(static_cast<int>(held - shards.begin()))->set_worker_lost(true);
  // The ranks of a running job have the state, or will say that they cannot read it.
  if (running() || IsWhole(replica)) return change;
  change.moves_step = true;
  VoidSteps(absl::StrCat(worker.name(), " ", how), change);
  return change;
}

bool JobMachine::IsWhole(const v1::Replica& replica) {
  return std::ranges::none_of(replica.shards(), [&](const v1::ReplicaShard& shard) {
    return shard.worker_lost() && replica.shards(shard.partner()).worker_lost();
  });
}

int64_t JobMachine::StepsAtRisk() const {
  if (ended() || is_script()) return 0;
  const bool has_replica = status().has_replica() && IsWhole(status().replica());
  return step() -
         (has_replica ? status().replica().step_state().step() : status().checkpoint_step());
}

}  // namespace zerod
