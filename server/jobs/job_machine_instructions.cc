// Which workers a job should be on, and the instructions that carry out its pending requests.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "server/jobs/job_machine.h"

namespace zerod {

void JobMachine::SetPool(const Pool& pool) {
  if (pool != pool_) pool_steady_ = absl::ZeroDuration();
  pool_ = pool;
}

Claim JobMachine::ClaimOnPool(int retiring_members) const {
  Claim claim{.min_workers = std::max(status().min_workers(), 1),
              .max_workers = status().wanted_workers(),
              .elastic = status().min_workers() > 0,
              .priority = status().priority(),
              .can_pause = !is_script()};
  if (running()) {
    claim.state = Claim::State::kRunning;
    claim.had = status().members_size() - retiring_members;
  } else if (recovering()) {
    claim.state = Claim::State::kRecovering;
    claim.had = status().awaited_workers();
    claim.patient = state_steady_ <= lease_.length;
  } else if (!claim.elastic) {
    claim.min_workers = claim.max_workers;
  }
  return claim;
}

int JobMachine::WorkersToStart() const {
  if (!prepared() || !(queued() || recovering())) return 0;
  const Claim claim = ClaimOnPool(0);
  if (pool_.free < claim.min_workers) return 0;
  const bool all_there = pool_.free >= std::min(claim.max_workers, claim.had);
  return all_there || pool_steady_ > lease_.worker_wait() ? std::min(pool_.free, claim.max_workers)
                                                          : 0;
}

bool JobMachine::WantsOtherWorkers() const {
  if (stop_pause_ > absl::ZeroDuration()) return false;
  const int missing = status().wanted_workers() - status().members_size();
  if (missing < 0 || pool_.retiring_members > 0 || pool_.surplus > 0) return true;
  if (status().members_size() < status().min_workers()) return true;
  // Workers that arrive one by one are taken on together.
  return missing > 0 && pool_.free > 0 &&
         (pool_.free >= missing || pool_steady_ > lease_.worker_wait());
}

bool JobMachine::YieldsAll() const {
  return pool_.surplus > 0 && pool_.surplus + pool_.retiring_members >= status().members_size();
}

void JobMachine::AddInstructions(JobChange& change, Instant now) const {
  const v1::JobSpec& spec = job_.spec();
  const int64_t step = change.status.step_state().step();
  const bool last = step == spec.steps();
  const bool stop = !last && (status().pause_wanted() || WantsOtherWorkers());
  // The save of an earlier step may have been under way when the job rolled back to a replica.
  const bool follows_replica = step == status().start_step() + 1 && status().has_replica();
  const int64_t every = spec.checkpoint_every();
  const bool by_steps =
      every > 0 && step / every > (follows_replica ? status().checkpoint_step() : step - 1) / every;
  const bool by_time =
      spec.checkpoint_seconds() > 0 && now - last_save_ >= absl::Seconds(spec.checkpoint_seconds());
  if (!parameters_.empty()) {
    change.step->mutable_orders()->mutable_parameters()->Assign(parameters_.begin(),
                                                                parameters_.end());
  }
  if (is_script()) return;
  const std::optional<v1::ReplicaOffer> offer = CommonOffer(change);
  // After a pause or a drain, the workers may be gone before anybody has read their memory.
  const bool may_stop_in_memory = offer && status().replica_trouble().empty() &&
                                  !status().pause_wanted() && pool_.retiring_members == 0 &&
                                  !YieldsAll();
  const bool save = last || by_steps || by_time || status().save_wanted() ||
                    (stop && !may_stop_in_memory) || (follows_replica && !offer);
  const bool replicate = stop ? !save : !last && offer && offer->due();
  if (!save && !replicate) return;
  v1::StepOrders& orders = *change.step->mutable_orders();
  orders.set_save(save);
  orders.set_replicate(replicate);
  orders.set_stop(stop);
  orders.set_lr_journal(lr_journal_.Format(step));
  if (stop) change.status.set_stop_step(step);
  if (status().save_wanted()) change.status.set_wanted_save_step(step);
  change.status.set_save_wanted(false);
}

// Nothing if the save is settled already.
absl::StatusOr<JobMachine::Outcome> JobMachine::Settle(const v1::RankId& id,
                                                       const v1::StepRecord& record) const {
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  const int64_t step = record.decision().next().step();
  if (record.generation() != id.generation() || !record.orders().save()) {
    return absl::FailedPreconditionError(
        absl::StrCat("generation ", id.generation(), " had no instruction to save at step ", step));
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
  if (status().replica().step_state().step() <= step) change->status.clear_replica();
  if (status().has_fault()) change->status.mutable_fault()->clear_since_checkpoint();
  AddEvent(*change, v1::JOB_EVENT_KIND_SAVED, step, path);
  return change;
}

absl::StatusOr<JobMachine::Outcome> JobMachine::SaveFailed(const v1::RankId& id,
                                                           const v1::StepRecord& record,
                                                           std::string_view message) const {
  ZEROD_ASSIGN_OR_RETURN(Outcome change, Settle(id, record));
  if (!change) return change;
  // Neither a resize nor a pause is worth the unsaved steps. But `train` pauses its job in order to
  // exit, and needs the processes gone.
  if (record.orders().stop() && (job_.has_request() || !status().pause_wanted())) {
    change->status.clear_stop_step();
    change->status.set_pause_wanted(false);
  }
  AddEvent(*change, v1::JOB_EVENT_KIND_SAVE_FAILED, record.decision().next().step(), message);
  return change;
}

bool JobMachine::LastSaveHasFailed() const {
  const int64_t last = job_.spec().steps();
  return status().settled_step() == last && status().checkpoint_step() < last;
}

absl::StatusOr<JobMachine::Outcome> JobMachine::ResultFailed(const v1::RankId& id,
                                                             std::string_view message) const {
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  if (!LastSaveHasFailed()) return Outcome();
  const std::string what = absl::StrCat("the result could not be written: ", message);
  // `train` pauses its job in order to exit.
  if (status().pause_wanted() && !job_.has_request()) {
    return Outcome(Failure(absl::StatusCode::kAborted, what));
  }
  JobChange change{.status = status()};
  change.status.set_settled_step(step() - 1);
  AddEvent(change, v1::JOB_EVENT_KIND_WARNING, step(),
           absl::StrCat(what,
                        ". The ranks hold the only copy of the weights, and keep trying until you "
                        "mend --out or stop the job"));
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Leave(const v1::RankId& id, int64_t step) {
  ZEROD_RETURN_IF_ERROR(Heartbeat(id));
  if (step < 1 || step > this->step()) {
    return absl::FailedPreconditionError(absl::StrCat("step ", step, " has not been decided"));
  }
  if (step != status().stop_step()) return Outcome();
  if (id.rank() == 0 && std::max(status().settled_step(), status().replicated_step()) < step) {
    return absl::FailedPreconditionError(
        absl::StrCat("the save of step ", step, " is neither committed nor reported as failed"));
  }
  ranks_[id.rank()].left_at = step;
  if (!std::ranges::all_of(ranks_, [step](const Rank& rank) { return rank.left_at == step; })) {
    return Outcome();
  }
  return Outcome(Stop());
}

JobChange JobMachine::Stop() const {
  JobChange change = RollBack("");
  if (pool_.yields_to.empty() || status().pause_wanted()) return change;
  if (YieldsAll()) change.status.set_state(v1::JOB_STATE_QUEUED);
  v1::JobEvent& event = AddEvent(
      change, v1::JOB_EVENT_KIND_PREEMPTED, change.status.step_state().step(),
      absl::StrCat("Gave ", YieldsAll() ? "all its workers" : Counted(pool_.surplus, "worker"),
                   " to job ", pool_.yields_to, ", which is more urgent"));
  event.set_value(pool_.surplus);
  event.set_user(pool_.yields_to_owner);
  return change;
}

}  // namespace zerod
