// What people see of the jobs and the workers. Only a watcher that is behind reads the history.

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "server/coordinator.h"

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
  progress.set_seconds_per_step(machine.pace().seconds_per_step());
  progress.set_tokens_per_second(machine.pace().tokens_per_second());
  progress.set_seconds_left(progress.seconds_per_step() *
                            static_cast<double>(progress.steps() - machine.step()));
  return progress;
}

// The stored status, and what is small of the rest.
void AddSummary(const JobEntry& entry, v1::JobStatus& status) {
  const JobMachine& machine = entry.machine;
  *status.mutable_progress() = ProgressOf(entry);
  if (machine.queued() || machine.recovering()) status.set_reason(entry.waits_for);
  if (const std::optional<Pace::Straggler> straggler = machine.Straggler()) {
    if (straggler->rank) status.set_straggler(status.members(*straggler->rank).name());
    status.set_straggler_reason(straggler->what);
  }
}

v1::RankStatus RankStatusOf(const JobMachine& machine, int rank) {
  v1::RankStatus status = machine.pace().StatusOf(rank);
  status.set_worker(machine.status().members(rank).name());
  return status;
}

v1::Job Outline(const JobEntry& entry) {
  v1::Job job = entry.machine.job();
  AddSummary(entry, *job.mutable_status());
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

}  // namespace

v1::JobStatus Coordinator::StatusOf(const JobEntry& entry) const {
  const JobMachine& machine = entry.machine;
  v1::JobStatus status = machine.status();
  AddSummary(entry, status);
  if (machine.ended()) return status;
  status.mutable_free_workers()->Assign(free_workers_.begin(), free_workers_.end());
  for (int rank = 0; machine.running() && rank < status.members_size(); ++rank) {
    *status.add_ranks() = RankStatusOf(machine, rank);
  }
  return status;
}

v1::Job Coordinator::Describe(const JobEntry& entry) const {
  v1::Job job = entry.machine.job();
  *job.mutable_status() = StatusOf(entry);
  return job;
}

absl::StatusOr<v1::GetJobResponse> Coordinator::GetJob(const v1::GetJobRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* entry, Find(request.job_id()));
  v1::GetJobResponse response;
  *response.mutable_job() = Describe(*entry);
  return response;
}

absl::StatusOr<v1::ListJobsResponse> Coordinator::ListJobs(const v1::ListJobsRequest& request) {
  constexpr int kUsualPage = 100;
  constexpr int kLargestPage = 1000;
  if (request.page_size() < 0) return absl::InvalidArgumentError("page_size is negative");
  const int size =
      request.page_size() == 0 ? kUsualPage : std::min(request.page_size(), kLargestPage);
  const absl::MutexLock lock(mutex_);
  // A token is the number of jobs that are older than the page before. No job is ever removed.
  size_t left = jobs_.size();
  if (!request.page_token().empty() &&
      (!absl::SimpleAtoi(request.page_token(), &left) || left > jobs_.size())) {
    return absl::InvalidArgumentError("page_token is not one that ListJobs has returned");
  }
  v1::ListJobsResponse response;
  for (; left > 0; --left) {
    const JobEntry& entry = *jobs_[left - 1];
    if (request.only_active() && entry.machine.ended()) continue;
    if (response.jobs_size() == size) {
      response.set_next_page_token(absl::StrCat(left));
      break;
    }
    *response.add_jobs() = Outline(entry);
  }
  return response;
}

absl::StatusOr<v1::ListCheckpointsResponse> Coordinator::ListCheckpoints(
    const v1::ListCheckpointsRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* entry, Find(request.job_id()));
  v1::ListCheckpointsResponse response;
  *response.mutable_checkpoints() = entry->machine.job().checkpoints().kept();
  return response;
}

absl::StatusOr<v1::ListWorkersResponse> Coordinator::ListWorkers(
    const v1::ListWorkersRequest& /*request*/) {
  const absl::MutexLock lock(mutex_);
  v1::ListWorkersResponse response;
  for (const auto& [name, session] : sessions_) {
    v1::Worker& worker = *response.add_workers();
    *worker.mutable_id() = session->worker;
    *worker.mutable_info() = session->info;
    worker.set_join_time(session->join_time);
    worker.set_draining(session->retiring);
    worker.set_tasks(static_cast<int>(session->tasks.size()));
    if (const Seat* seat = SeatOf(*session)) {
      worker.set_job_id(seat->entry->machine.job().id());
      *worker.mutable_rank() = RankStatusOf(seat->entry->machine, seat->rank);
    }
  }
  return response;
}

absl::StatusOr<std::shared_ptr<Watch>> Coordinator::Open(const v1::WatchJobRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* entry, Find(request.job_id()));
  // A step that is ahead of the job may be one that a later event has voided: News() finds out.
  const int64_t events = entry->machine.status().events();
  if (request.after_step() < 0 || request.after_event() < 0 || request.after_event() > events) {
    return absl::OutOfRangeError(absl::StrCat("after_step is ", request.after_step(),
                                              " and after_event is ", request.after_event(),
                                              ", but the job has ", events, " events"));
  }
  return std::make_shared<Watch>(request.job_id(), request.after_step(), request.after_event());
}

void Coordinator::Next(const std::shared_ptr<Watch>& watch, Reply<v1::WatchJobResponse> reply) {
  const absl::MutexLock lock(mutex_);
  JobEntry& entry = *jobs_by_id_.at(watch->job_id);
  entry.watchers.Add([this, &entry, watch, reply = std::move(reply)] {
    mutex_.AssertHeld();
    std::optional<absl::StatusOr<v1::WatchJobResponse>> news = News(entry, *watch);
    if (!news) return false;
    reply(*std::move(news));
    return true;
  });
}

void Coordinator::Close(Watch& watch) {
  const absl::MutexLock lock(mutex_);
  watch.closed = true;
  jobs_by_id_.at(watch.job_id)->watchers.Wake();
}

std::optional<absl::StatusOr<v1::WatchJobResponse>> Coordinator::News(const JobEntry& entry,
                                                                      Watch& watch) const {
  constexpr size_t kStepsInAMessage = 1000;
  constexpr size_t kEventsInAMessage = 100;
  if (watch.closed) return absl::CancelledError("the watcher has left");
  const JobMachine& machine = entry.machine;
  v1::WatchJobResponse response;
  if (watch.after_event < machine.status().events()) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::JobEvent> events,
                           store_->ReadEvents(watch.job_id, watch.after_event, kEventsInAMessage));
    if (events.empty()) return absl::DataLossError("events are missing from the job store");
    response.mutable_events()->Assign(events.begin(), events.end());
    for (const v1::JobEvent& event : events) {
      if (event.kind() != v1::JOB_EVENT_KIND_WENT_BACK) continue;
      watch.after_step = std::min(watch.after_step, event.step());
    }
    watch.after_event = events.back().number();
    if (watch.after_event < machine.status().events()) return response;
  }
  if (watch.after_step > machine.step()) {
    return absl::OutOfRangeError(absl::StrCat("after_step is ", watch.after_step,
                                              ", but the job is at step ", machine.step()));
  }
  if (watch.after_step + 1 == machine.step() && entry.last_step.has_decision()) {
    *response.add_steps() = entry.last_step;
    ++watch.after_step;
  } else if (watch.after_step < machine.step()) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::StepRecord> steps,
                           store_->ReadSteps(watch.job_id, watch.after_step, kStepsInAMessage));
    response.mutable_steps()->Assign(steps.begin(), steps.end());
    // The steps of an inherited checkpoint have no records.
    watch.after_step = steps.empty() ? machine.step() : steps.back().decision().next().step();
    if (watch.after_step < machine.step()) return response;
  }
  *response.mutable_status() = StatusOf(entry);
  std::string status = response.status().SerializeAsString();
  if (status == watch.sent_status) {
    if (!machine.ended()) return std::nullopt;
    return EndOfStream();
  }
  watch.sent_status = std::move(status);
  return response;
}

}  // namespace zerod
