#include "server/jobs/job_view.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

v1::Progress ProgressOf(const JobEntry& entry) {
  const JobMachine& machine = entry.machine;
  v1::Progress progress;
  progress.set_steps(machine.job().spec().steps());
  progress.set_skipped_steps(machine.step() - machine.status().step_state().applied());
  if (entry.last_step.has_decision()) {
    const v1::StepDecision& decision = entry.last_step.decision();
    progress.set_lr(decision.lr());
    if (decision.action() != v1::STEP_ACTION_SKIP_NO_TARGETS) {
      progress.set_loss(decision.loss());
      progress.set_grad_norm(decision.grad_norm());
    }
  }
  progress.set_steps_at_risk(machine.StepsAtRisk());
  if (machine.StandsStill()) return progress;
  progress.set_seconds_per_step(machine.pace().seconds_per_step());
  progress.set_tokens_per_second(machine.pace().tokens_per_second());
  progress.set_seconds_left(
      progress.seconds_per_step() *
      static_cast<double>(std::max<int64_t>(progress.steps() - machine.step(), 0)));
  return progress;
}

// The stored status, and what is small of the rest.
void AddSummary(const JobEntry& entry, v1::JobStatus& status) {
  const JobMachine& machine = entry.machine;
  *status.mutable_progress() = ProgressOf(entry);
  if (machine.queued() || machine.recovering())
    status.set_reason(entry.waits_for.empty()
                          ? "waiting for its turn, behind earlier jobs of its owner"
                          : entry.waits_for);
  if (const std::optional<Pace::Straggler> straggler = machine.Straggler()) {
    if (straggler->rank) status.set_straggler(status.members(*straggler->rank).name());
    status.set_straggler_reason(straggler->what);
  }
}

}  // namespace

v1::JobStatus StatusOf(const JobEntry& entry, std::span<const std::string> free_workers) {
  const JobMachine& machine = entry.machine;
  v1::JobStatus status = machine.status();
  AddSummary(entry, status);
  if (machine.ended()) return status;
  status.mutable_free_workers()->Assign(free_workers.begin(), free_workers.end());
  for (int rank = 0; machine.running() && rank < status.members_size(); ++rank) {
    *status.add_ranks() = RankStatusOf(machine, rank);
  }
  return status;
}

v1::RankStatus RankStatusOf(const JobMachine& machine, int rank) {
  v1::RankStatus status = machine.pace().StatusOf(rank);
  status.set_worker(machine.status().members(rank).name());
  return status;
}

v1::Job OutlineOf(const JobEntry& entry) {
  v1::Job job = entry.machine.job();
  AddSummary(entry, *job.mutable_status());
  job.clear_replica_key();
  job.mutable_status()->clear_local_ranks();
  job.mutable_status()->clear_lr_journal();
  if (job.has_spec()) {
    job.mutable_spec()->clear_config_json();
    job.mutable_spec()->clear_description();
  }
  if (job.has_request()) {
    job.mutable_request()->clear_config_json();
    job.mutable_request()->clear_flags();
  }
  return job;
}

std::optional<absl::StatusOr<v1::WatchJobResponse>> Watch::Poll(
    std::span<const std::string> free_workers) {
  constexpr size_t kStepsInAMessage = 1000;
  constexpr size_t kEventsInAMessage = 100;
  if (closed_) return absl::CancelledError("the watcher has left");
  if (entry_.deleted) return absl::NotFoundError(absl::StrCat("job ", entry_.id(), " was deleted"));
  const JobMachine& machine = entry_.machine;
  v1::WatchJobResponse response;
  if (after_event_ < machine.status().events()) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::JobEvent> events,
                           history_.ReadEvents(entry_.id(), after_event_, kEventsInAMessage));
    if (events.empty()) return absl::DataLossError("events are missing from the job store");
    response.mutable_events()->Assign(events.begin(), events.end());
    for (const v1::JobEvent& event : events) {
      if (event.kind() != v1::JOB_EVENT_KIND_WENT_BACK) continue;
      after_step_ = std::min(after_step_, event.step());
    }
    after_event_ = events.back().number();
    if (after_event_ < machine.status().events()) return response;
  }
  if (after_step_ > machine.step()) {
    return absl::OutOfRangeError(
        absl::StrCat("after_step is ", after_step_, ", but the job is at step ", machine.step()));
  }
  if (after_step_ + 1 == machine.step() && entry_.last_step.has_decision()) {
    *response.add_steps() = entry_.last_step;
    ++after_step_;
  } else if (after_step_ < machine.step()) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::StepRecord> steps,
                           history_.ReadSteps(entry_.id(), after_step_, kStepsInAMessage));
    response.mutable_steps()->Assign(steps.begin(), steps.end());
    // The steps of an inherited checkpoint have no records.
    after_step_ = steps.empty() ? machine.step() : steps.back().decision().next().step();
    if (after_step_ < machine.step()) return response;
  }
  *response.mutable_status() = StatusOf(entry_, free_workers);
  std::string status = response.status().SerializeAsString();
  if (status == sent_status_) {
    if (!machine.ended()) return std::nullopt;
    return EndOfStream();
  }
  sent_status_ = std::move(status);
  return response;
}

}  // namespace zerod
