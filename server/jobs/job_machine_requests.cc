// What people request of a job. A request is stored, and stays pending until a step can meet it.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "rpc/job_status.h"
#include "server/jobs/input_check.h"
#include "server/jobs/job_machine.h"
#include "server/jobs/limits.h"

namespace zerod {

absl::Status JobMachine::Refuse(std::string_view why) const {
  return absl::FailedPreconditionError(absl::StrCat("job ", job_.id(), " ", why));
}

absl::Status JobMachine::CheckStepsAreLeft() const {
  if (ended()) return Refuse("has ended");
  const bool has_more = !prepared() || is_script() || step() < job_.spec().steps();
  return has_more ? absl::OkStatus() : Refuse("is past its last step");
}

absl::Status JobMachine::CheckCanBeSteered() const {
  if (!is_script()) return CheckStepsAreLeft();
  return Refuse(
      "is a script with a loop of its own, which alone saves, stops and sets the learning rate. A "
      "zerod.Program leaves those to the coordinator");
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Save() const {
  ZEROD_RETURN_IF_ERROR(CheckCanBeSteered());
  if (status().pause_wanted()) return Refuse("is paused, or about to be");
  JobChange change{.status = status()};
  change.status.set_save_wanted(true);
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Resize(int workers, int min_workers) const {
  ZEROD_RETURN_IF_ERROR(CheckWorkerCounts(min_workers, workers));
  ZEROD_RETURN_IF_ERROR(CheckCanBeSteered());
  JobChange change{.status = status()};
  v1::JobStatus& next = change.status;
  next.set_wanted_workers(workers);
  next.set_min_workers(min_workers > 0 ? min_workers : std::min(next.min_workers(), workers));
  ZEROD_RETURN_IF_ERROR(CheckFit(job_.spec(), next));
  next.set_resizes(status().resizes() + 1);
  if (workers != status().wanted_workers() || next.min_workers() != status().min_workers()) {
    AddEvent(change, v1::JOB_EVENT_KIND_RESIZED, step(), WorkerRange(next)).set_value(workers);
  }
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Pause() const {
  if (ended()) return Refuse("has ended");
  if (is_script()) return CheckCanBeSteered();
  if (status().pause_wanted()) return Outcome();
  const bool nothing_to_save =
      running() && step() == status().start_step() && !status().has_replica();
  JobChange change = nothing_to_save ? RollBack("") : JobChange{.status = status()};
  change.status.set_pause_wanted(true);
  if (change.status.state() != v1::JOB_STATE_RUNNING) EnterPause(change);
  return Outcome(std::move(change));
}

void JobMachine::EnterPause(JobChange& change) {
  change.status.set_state(v1::JOB_STATE_PAUSED);
  AddEvent(change, v1::JOB_EVENT_KIND_PAUSED, change.status.step_state().step(), "");
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Resume() const {
  if (ended()) return Refuse("has ended: submit it again to go on from its last checkpoint");
  if (!status().pause_wanted()) return Outcome();
  JobChange change{.status = status()};
  change.status.set_pause_wanted(false);
  if (status().state() == v1::JOB_STATE_PAUSED) {
    change.status.set_state(v1::JOB_STATE_QUEUED);
    AddEvent(change, v1::JOB_EVENT_KIND_RESUMED, step(), "");
  }
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Cancel() const {
  if (status().state() == v1::JOB_STATE_CANCELLED) return Outcome();
  if (ended()) return Refuse("has ended");
  return Outcome(End(v1::JOB_STATE_CANCELLED, v1::JOB_EVENT_KIND_CANCELLED, ""));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::SetLearningRate(LrJournal::Value lr) const {
  if (lr) ZEROD_RETURN_IF_ERROR(LrJournal::CheckValue(*lr));
  ZEROD_RETURN_IF_ERROR(CheckCanBeSteered());
  LrJournal journal = lr_journal_;
  journal.Set(step() + 1, lr);
  if (journal.size() > kMaxLrChanges) {
    return absl::ResourceExhaustedError(
        absl::StrCat("job ", job_.id(), " has had ", kMaxLrChanges,
                     " changes of its learning rate, which is the limit"));
  }
  JobChange change{.status = status()};
  change.status.set_lr_journal(journal.Format());
  if (change.status.lr_journal() == status().lr_journal()) return Outcome();
  v1::JobEvent& event = AddEvent(change, v1::JOB_EVENT_KIND_LR_CHANGED, step() + 1,
                                 lr ? absl::StrCat("lr ", *lr) : "lr follows the schedule");
  if (lr) event.set_value(*lr);
  return Outcome(std::move(change));
}

absl::Status JobMachine::RequestParameter(uint64_t task_id, std::string_view name) {
  ZEROD_RETURN_IF_ERROR(CheckStepsAreLeft());
  if (!running()) return Refuse("is not running, so no worker holds its tensors");
  v1::ParameterOrder& read = parameters_.emplace_back();
  read.set_task_id(task_id);
  read.set_name(name);
  return absl::OkStatus();
}

void JobMachine::WithdrawParameter(uint64_t task_id) {
  std::erase_if(parameters_, [&](const auto& read) { return read.task_id() == task_id; });
}

bool JobMachine::DependsOn(std::string_view checkpoint) const {
  if (ended()) return false;
  if (!prepared()) return job_.request().from_checkpoint() == checkpoint;
  const auto& kept = job_.checkpoints().kept();
  return !kept.empty() && kept.rbegin()->path() == checkpoint;
}

JobMachine::Outcome JobMachine::CheckpointDeleted(std::string_view path) const {
  // If the job has come to need it meanwhile, its ranks find it missing and roll back further.
  if (DependsOn(path)) return std::nullopt;
  JobChange change{.status = status(), .checkpoints = job_.checkpoints()};
  auto& kept = *change.checkpoints->mutable_kept();
  const auto found = std::ranges::find(kept, path, &v1::Checkpoint::path);
  if (found == kept.end()) return std::nullopt;
  AddEvent(change, v1::JOB_EVENT_KIND_CHECKPOINT_DELETED, found->step_state().step(), path);
  kept.erase(found);
  change.status.set_checkpoint_step(kept.empty() ? 0 : kept.rbegin()->step_state().step());
  return change;
}

}  // namespace zerod
