// How a job notices a fault, rolls back for it, and gives up.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "server/jobs/job_machine.h"

namespace zerod {

absl::StatusOr<JobMachine::Outcome> JobMachine::Fail(const v1::RankId& id,
                                                     const absl::Status& cause) {
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (!running()) return Outcome();
  if (absl::IsUnavailable(cause)) {
    ranks_[id.rank()].phase = Rank::Phase::kLostPeer;
    if (!peer_loss_)
      peer_loss_ = PeerLoss{.rank = id.rank(), .message = std::string(cause.message())};
    // The last to lose a peer has nobody left to wait for.
    return AllRanks(Rank::Phase::kLostPeer) ? PeerLossFault() : Outcome();
  }
  if (absl::IsDataLoss(cause) && !is_script() && step() == status().start_step() && step() > 0) {
    return Outcome(DropDamaged(cause.message()));
  }
  const std::string what = absl::StrCat("failed: ", cause.message());
  // Whatever kept it from saving and from finishing, to train again would not mend it.
  const bool is_final = absl::IsInvalidArgument(cause) || LastSaveHasFailed();
  return Outcome(is_final ? Failure(cause.code(), Blame(id.rank(), what))
                          : RankFault(id.rank(), cause.code(), what));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::RankExited(const v1::RankId& id,
                                                           std::string_view how) {
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (!running() || ranks_[id.rank()].done()) return Outcome();
  return Outcome(RankFault(id.rank(), absl::StatusCode::kAborted, how));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Declined(const v1::RankId& id,
                                                         std::string_view how) const {
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (!running()) return Outcome();
  JobChange change = RollBack(
      absl::StrCat("rank ", id.rank(), " on ", status().members(id.rank()).name(), " ", how));
  change.status.set_awaited_workers(0);
  return Outcome(std::move(change));
}

JobMachine::Outcome JobMachine::WorkerLost(int rank, std::string_view how,
                                           bool earlier_loss) const {
  if (!running() || ranks_[rank].phase == Rank::Phase::kFinished) return std::nullopt;
  const std::string cause = absl::StrCat(status().members(rank).name(), " ", how);
  const bool joined = ranks_[rank].phase != Rank::Phase::kStarting;
  if (!joined && earlier_loss) return RollBack(cause);
  JobChange change = Fault(absl::StatusCode::kAborted, cause, /*counts_as_attempt=*/joined);
  change.culprit = Culprit{.rank = rank, .cause = cause, .worker_lost = true, .joined = joined};
  return change;
}

JobChange JobMachine::RankFault(int rank, absl::StatusCode code, std::string_view what) const {
  const std::string cause = Blame(rank, what);
  JobChange change = Fault(code, cause);
  change.culprit =
      Culprit{.rank = rank, .cause = cause, .joined = ranks_[rank].phase != Rank::Phase::kStarting};
  return change;
}

JobChange JobMachine::Excuse(std::string_view cause) const {
  JobChange change = RollBack(cause);
  v1::JobStatus& next = change.status;
  next.set_recoveries(status().recoveries() + 1);
  next.set_awaited_workers(std::max(next.awaited_workers() - 1, 0));
  v1::Fault& fault = *next.mutable_fault();
  if (fault.step() != step() + 1) fault.clear_tries();
  fault.set_step(step() + 1);
  if (fault.tries() == 0) fault.set_cause(cause);
  return change;
}

JobMachine::Outcome JobMachine::Tick(absl::Duration listened) {
  pool_steady_ += listened;
  state_steady_ += listened;
  pace_.Tick(listened);
  stop_pause_ -= std::min(stop_pause_, listened);
  if (!running()) return std::nullopt;
  for (int r = 0; r < std::ssize(ranks_); ++r) {
    Rank& rank = ranks_[r];
    if (rank.done()) continue;
    rank.silence += listened;
    const bool starting = rank.phase == Rank::Phase::kStarting;
    const absl::Duration limit = starting ? lease_.start_up() : lease_.length;
    if (rank.silence <= limit) continue;
    return RankFault(r, absl::StatusCode::kDeadlineExceeded,
                     absl::StrCat(starting ? "did not call the coordinator within "
                                           : "is frozen: it sent no heartbeat for ",
                                  absl::FormatDuration(limit)));
  }
  if (peer_loss_) {
    peer_loss_->waited += listened;
    return peer_loss_->waited > lease_.root_cause_wait() ? PeerLossFault() : Outcome();
  }
  return Stalled() ? OnStall() : std::nullopt;
}

JobMachine::Outcome JobMachine::OnStall() const {
  const bool is_fault =
      pace_.still() > stall_limit_ && std::ranges::all_of(ranks_, &Rank::replaceable);
  if (!is_fault && stall_reported_) return std::nullopt;
  const Pace::Straggler stuck = Straggler().value();
  if (!is_fault) {
    JobChange change{.status = status()};
    AddEvent(change, v1::JOB_EVENT_KIND_STALLED, step(), stuck.what);
    return change;
  }
  const std::string cause =
      absl::StrCat(stuck.what, ", for over ", absl::FormatDuration(stall_limit_));
  JobChange change = Fault(absl::StatusCode::kDeadlineExceeded, cause);
  if (stuck.rank) change.culprit = Culprit{.rank = *stuck.rank, .cause = cause, .joined = true};
  return change;
}

bool JobMachine::StandsStill() const {
  constexpr int kSteps = 5;
  const absl::Duration usual = absl::Seconds(pace_.seconds_per_step());
  return pace_.still() > (usual > absl::ZeroDuration() ? std::max(lease_.length, kSteps * usual)
                                                       : lease_.start_up());
}

bool JobMachine::Stalled() const {
  // A script may do anything between two steps.
  return running() && !is_script() && step() < job_.spec().steps() && StandsStill() &&
         AllRanks(Rank::Phase::kTraining);
}

std::optional<Pace::Straggler> JobMachine::Straggler() const {
  const bool stalled = Stalled();
  std::optional<Pace::Straggler> found = stalled ? pace_.FurthestBehind() : pace_.Slowest();
  if (!found) return found;
  found->what =
      absl::StrCat(stalled ? absl::StrCat("step ", step() + 1, " has stalled: ") : "",
                   found->rank ? Blame(*found->rank, found->what) : "every rank " + found->what);
  return found;
}

JobChange JobMachine::RollBack(std::string_view cause, JobChange change) const {
  change.ends_generation = true;
  v1::JobStatus& next = change.status;
  next.set_state(v1::JOB_STATE_RECOVERING);
  next.set_generation(next.generation() + 1);
  // Also after a planned stop: some may still be reconnecting to a restarted coordinator.
  next.set_awaited_workers(next.members_size() - pool_.retiring_members - pool_.surplus);
  next.clear_members();
  next.clear_local_ranks();
  next.clear_stop_step();
  if (next.wanted_save_step() > 0) next.set_save_wanted(true);
  next.clear_wanted_save_step();
  if (is_script()) {
    AddEvent(change, v1::JOB_EVENT_KIND_RESTARTED, step(), cause);
    return change;
  }
  VoidSteps(std::string(cause), change);
  if (next.pause_wanted()) EnterPause(change);
  return change;
}

void JobMachine::VoidSteps(std::string cause, JobChange& change) const {
  v1::JobStatus& next = change.status;
  ResetToNewest(config_, change.checkpoints.value_or(job_.checkpoints()), next);
  if (next.has_replica() && !IsWhole(next.replica())) {
    absl::StrAppend(&cause, cause.empty() ? "" : ". ",
                    "Too many workers are lost for the replica of step ",
                    next.replica().step_state().step(), " to be whole");
    next.clear_replica();
  }
  if (next.has_replica()) *next.mutable_step_state() = next.replica().step_state();
  const int64_t kept = next.step_state().step();
  next.set_repeated_steps(next.repeated_steps() + step() - kept);
  if (next.evaluation().step() > kept) next.clear_evaluation();
  AddEvent(change, v1::JOB_EVENT_KIND_WENT_BACK, kept, cause).set_from_replica(next.has_replica());
}

JobChange JobMachine::Fault(absl::StatusCode code, std::string_view cause,
                            bool counts_as_attempt) const {
  v1::Fault fault = status().fault();
  const int earlier_attempts = fault.step() == step() + 1 ? fault.tries() : 0;
  fault.set_tries(earlier_attempts + (counts_as_attempt ? 1 : 0));
  fault.set_step(step() + 1);
  fault.set_since_checkpoint(fault.since_checkpoint() + 1);
  constexpr absl::StatusCode kPeerLoss = absl::StatusCode::kUnavailable;
  if (earlier_attempts == 0 ||
      (absl::StatusCode{fault.error_code()} == kPeerLoss && code != kPeerLoss)) {
    fault.set_cause(cause);
    fault.set_error_code(static_cast<int>(code));
  }
  if (fault.tries() >= kMaxAttempts) {
    const bool in_a_step = is_script() || fault.step() <= job_.spec().steps();
    return Failure(absl::StatusCode{fault.error_code()},
                   absl::StrCat(fault.cause(), ". ",
                                in_a_step ? absl::StrCat("Step ", fault.step()) : "The result",
                                " was attempted ", fault.tries(), " times"));
  }
  if (fault.since_checkpoint() >= kMaxFaultsBetweenCheckpoints) {
    return Failure(code, absl::StrCat(cause, ". That makes ", fault.since_checkpoint(),
                                      " faults with no checkpoint between them: save more often"));
  }
  JobChange change = RollBack(cause);
  change.status.set_recoveries(status().recoveries() + 1);
  *change.status.mutable_fault() = std::move(fault);
  return change;
}

// What the generation was to start from.
JobChange JobMachine::DropDamaged(std::string_view cause) const {
  JobChange change{.status = status()};
  if (status().has_replica()) {
    change.status.clear_replica();
    return RollBack(absl::StrCat("the replica of step ", step(), " cannot be read: ", cause),
                    std::move(change));
  }
  change.checkpoints.emplace(job_.checkpoints()).mutable_kept()->RemoveLast();
  return RollBack(absl::StrCat("the checkpoint of step ", step(), " is damaged: ", cause),
                  std::move(change));
}

JobChange JobMachine::Failure(absl::StatusCode code, std::string_view reason) const {
  JobChange change = End(v1::JOB_STATE_FAILED, v1::JOB_EVENT_KIND_FAILED, reason);
  change.status.set_reason(reason);
  change.status.set_error_code(static_cast<int>(code));
  return change;
}

JobChange JobMachine::PeerLossFault() const {
  return Fault(absl::StatusCode::kUnavailable,
               Blame(peer_loss_->rank, absl::StrCat("lost a peer: ", peer_loss_->message)));
}

std::string JobMachine::Blame(int rank, std::string_view what) const {
  return absl::StrCat("rank ", rank, " on ", status().members(rank).name(), " ", what,
                      " (log: ", LogPath(rank), ")");
}

}  // namespace zerod
