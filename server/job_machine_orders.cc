// What people and workers wish of a job, and the saves and stops that bring it about.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "server/job_machine.h"

namespace zerod {

void JobMachine::SetPool(const Pool& pool) {
  if (pool != pool_) pool_steady_ = absl::ZeroDuration();
  pool_ = pool;
}

int JobMachine::WorkersToStart() const {
  const int wanted = status().wanted_workers();
  if (queued()) return pool_.free >= wanted ? wanted : 0;
  if (!recovering()) return 0;
  const bool all_there = pool_.free >= std::min(wanted, status().awaited_workers());
  return all_there || pool_steady_ > lease_.worker_wait() ? std::min(pool_.free, wanted) : 0;
}

bool JobMachine::WantsOtherWorkers() const {
  if (stop_pause_ > absl::ZeroDuration()) return false;
  const int missing = status().wanted_workers() - status().members_size();
  if (missing < 0 || pool_.retiring_members > 0) return true;
  // Workers that arrive one by one are taken on together.
  return missing > 0 && pool_.free > 0 &&
         (pool_.free >= missing || pool_steady_ > lease_.worker_wait());
}

void JobMachine::GiveOrders(JobChange& change, Instant now) const {
  const v1::JobSpec& spec = job_.spec();
  const int64_t step = change.status.step_state().step();
  const bool last = step == spec.steps();
  const bool stop = !last && (status().pause_wanted() || WantsOtherWorkers());
  const bool by_steps = spec.checkpoint_every() > 0 && step % spec.checkpoint_every() == 0;
  const bool by_time =
      spec.checkpoint_seconds() > 0 && now - last_save_ >= absl::Seconds(spec.checkpoint_seconds());
  if (!(last || stop || by_steps || by_time || status().save_wanted())) return;
  change.step->mutable_orders()->set_save(true);
  change.step->mutable_orders()->set_stop(stop);
  if (stop) change.status.set_stop_step(step);
  if (status().save_wanted()) change.status.set_wanted_save_step(step);
  change.status.set_save_wanted(false);
}

absl::Status JobMachine::CheckStepsAreLeft() const {
  const auto refuse = [&](std::string_view why) {
    return absl::FailedPreconditionError(absl::StrCat("job ", job_.id(), " ", why));
  };
  if (ended()) return refuse("has ended");
  if (status().pause_wanted()) return refuse("is paused, or about to be");
  return step() < job_.spec().steps() ? absl::OkStatus() : refuse("is past its last step");
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Save() const {
  ZEROD_RETURN_IF_ERROR(CheckStepsAreLeft());
  JobChange change{.status = status()};
  change.status.set_save_wanted(true);
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Resize(int workers) const {
  if (workers < 1) {
    return absl::InvalidArgumentError(absl::StrCat("workers must be at least 1, not ", workers));
  }
  ZEROD_RETURN_IF_ERROR(CheckStepsAreLeft());
  JobChange change{.status = status()};
  change.status.set_wanted_workers(workers);
  change.status.set_resizes(status().resizes() + 1);
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Pause() const {
  if (ended()) return CheckStepsAreLeft();
  if (status().pause_wanted()) return Outcome();
  const bool nothing_to_save = running() && step() == status().start_step();
  JobChange change =
      nothing_to_save ? GoBack(job_.checkpoints(), "") : JobChange{.status = status()};
  change.status.set_pause_wanted(true);
  if (change.status.state() != v1::JOB_STATE_RUNNING) change.status.set_state(v1::JOB_STATE_PAUSED);
  return Outcome(std::move(change));
}

// Nothing if the save is settled already.
absl::StatusOr<JobMachine::Outcome> JobMachine::Settle(const v1::RankId& id,
                                                       const v1::StepRecord& record) const {
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  const int64_t step = record.decision().next().step();
  if (record.generation() != id.generation() || !record.orders().save()) {
    return absl::FailedPreconditionError(
        absl::StrCat("generation ", id.generation(), " had no order to save at step ", step));
  }
  if (step <= status().settled_step()) return Outcome();
  JobChange change{.status = status()};
  change.status.set_settled_step(step);
  if (step >= status().wanted_save_step()) change.status.clear_wanted_save_step();
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Saved(const v1::RankId& id,
                                                      const v1::StepRecord& record,
                                                      std::string_view path) const {
  if (!path.starts_with(CheckpointRoot() + "/")) {
    return absl::InvalidArgumentError(absl::StrCat("'", path, "' is not in ", CheckpointRoot()));
  }
  ZEROD_ASSIGN_OR_RETURN(Outcome change, Settle(id, record));
  if (!change) return change;
  auto& kept = *change->checkpoints.emplace(job_.checkpoints()).mutable_kept();
  v1::Checkpoint& added = *kept.Add();
  added.set_path(path);
  *added.mutable_step_state() = record.decision().next();
  kept.DeleteSubrange(0, std::max(kept.size() - job_.spec().keep_checkpoints(), 0));
  const int64_t step = record.decision().next().step();
  change->status.set_checkpoint_step(step);
  if (status().has_fault()) change->status.mutable_fault()->clear_since_checkpoint();
  AddEvent(*change, v1::JOB_EVENT_KIND_SAVED, step, path);
  return change;
}

absl::StatusOr<JobMachine::Outcome> JobMachine::SaveFailed(const v1::RankId& id,
                                                           const v1::StepRecord& record,
                                                           std::string_view message) const {
  ZEROD_ASSIGN_OR_RETURN(Outcome change, Settle(id, record));
  if (!change) return change;
  // A resize can wait. Whoever pauses a job needs its processes gone.
  if (record.orders().stop() && !status().pause_wanted()) change->status.clear_stop_step();
  AddEvent(*change, v1::JOB_EVENT_KIND_SAVE_FAILED, record.decision().next().step(), message);
  return change;
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Leave(const v1::RankId& id, int64_t step) {
  ZEROD_RETURN_IF_ERROR(Heartbeat(id));
  if (step < 1 || step > this->step()) {
    return absl::FailedPreconditionError(absl::StrCat("step ", step, " has not been decided"));
  }
  if (step != status().stop_step()) return Outcome();
  if (id.rank() == 0 && status().settled_step() < step) {
    return absl::FailedPreconditionError(
        absl::StrCat("the save of step ", step, " is neither committed nor reported as failed"));
  }
  ranks_[id.rank()].left_at = step;
  if (!std::ranges::all_of(ranks_, [step](const Rank& rank) { return rank.left_at == step; })) {
    return Outcome();
  }
  return Outcome(GoBack(job_.checkpoints(), ""));
}

}  // namespace zerod
