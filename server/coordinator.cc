#include "server/coordinator.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "google/protobuf/util/message_differencer.h"

namespace zerod {

// After a failed write, nothing more can be promised, not even that the job failed. Ending the
// process tells every caller at once, and leaves the last synced state in force.
void Coordinator::DieUnlessStored(const absl::Status& status) {
  if (status.ok()) return;
  absl::FPrintF(stderr, "zerod-server: cannot write %s\n", status.message());
  std::_Exit(1);
}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Create(std::unique_ptr<JobStore> store,
                                                                 Lease lease) {
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::Job> jobs, store->ReadJobs());
  std::unique_ptr<Coordinator> coordinator(new Coordinator(std::move(store), lease));
  const absl::MutexLock lock(coordinator->mutex_);
  for (v1::Job& job : jobs) {
    ZEROD_ASSIGN_OR_RETURN(JobMachine machine, JobMachine::Create(std::move(job), lease, Now()));
    Entry& entry = coordinator->Add(std::move(machine));
    ZEROD_ASSIGN_OR_RETURN(entry.rendezvous,
                           coordinator->store_->ReadRendezvous(entry.machine.job().id()));
    coordinator->SeatMembers(entry);
  }
  return coordinator;
}

Coordinator::Coordinator(std::unique_ptr<JobStore> store, Lease lease)
    : lease_(lease), store_(std::move(store)), last_tick_(Now()) {}

Instant Coordinator::Now() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

absl::StatusOr<v1::SubmitJobResponse> Coordinator::SubmitJob(const v1::SubmitJobRequest& request) {
  if (request.request_id().empty()) return absl::InvalidArgumentError("request_id is empty");
  const absl::MutexLock lock(mutex_);
  v1::SubmitJobResponse response;
  for (const std::unique_ptr<Entry>& entry : jobs_) {
    const v1::Job& job = entry->machine.job();
    if (job.request_id() != request.request_id()) continue;
    if (!google::protobuf::util::MessageDifferencer::Equals(job.spec(), request.spec())) {
      return absl::AlreadyExistsError(absl::StrCat("request_id '", request.request_id(),
                                                   "' was used for job ", job.id(),
                                                   ", which differs"));
    }
    *response.mutable_job() = Describe(*entry);
    return response;
  }

  v1::Job job;
  job.set_sequence(jobs_.empty() ? 1 : jobs_.back()->machine.job().sequence() + 1);
  job.set_id(absl::StrCat(job.sequence()));
  job.set_request_id(request.request_id());
  *job.mutable_spec() = request.spec();
  *job.mutable_checkpoints() = request.inheritance().checkpoints();
  job.mutable_status()->set_generation(request.inheritance().generation());
  job.mutable_status()->set_recoveries(request.inheritance().recoveries());
  ZEROD_ASSIGN_OR_RETURN(JobMachine machine, JobMachine::Create(std::move(job), lease_, Now()));
  DieUnlessStored(store_->AddJob(machine.job()));
  const Entry& entry = Add(std::move(machine));
  Schedule();
  *response.mutable_job() = Describe(entry);
  return response;
}

absl::StatusOr<v1::GetJobResponse> Coordinator::GetJob(const v1::GetJobRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(const Entry* entry, Find(request.job_id()));
  v1::GetJobResponse response;
  *response.mutable_job() = Describe(*entry);
  return response;
}

template <typename Response>
absl::StatusOr<Response> Coordinator::Wish(
    const std::string& job_id,
    const std::function<absl::StatusOr<JobMachine::Outcome>(const JobMachine&)>& wish) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(Entry* const entry, Find(job_id));
  ZEROD_ASSIGN_OR_RETURN(const JobMachine::Outcome outcome, wish(entry->machine));
  Apply(*entry, outcome);
  Response response;
  *response.mutable_status() = StatusOf(*entry);
  return response;
}

absl::StatusOr<v1::SaveJobResponse> Coordinator::SaveJob(const v1::SaveJobRequest& request) {
  return Wish<v1::SaveJobResponse>(request.job_id(), &JobMachine::Save);
}

absl::StatusOr<v1::ResizeJobResponse> Coordinator::ResizeJob(const v1::ResizeJobRequest& request) {
  return Wish<v1::ResizeJobResponse>(request.job_id(), [&](const JobMachine& machine) {
    return machine.Resize(request.workers());
  });
}

absl::StatusOr<v1::PauseJobResponse> Coordinator::PauseJob(const v1::PauseJobRequest& request) {
  return Wish<v1::PauseJobResponse>(request.job_id(), &JobMachine::Pause);
}

absl::StatusOr<std::shared_ptr<Coordinator::Watch>> Coordinator::Open(
    const v1::WatchJobRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(const Entry* entry, Find(request.job_id()));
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
  Entry& entry = *jobs_by_id_.at(watch->job_id);
  Wait(entry, [this, &entry, watch, reply = std::move(reply)] {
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
  Wake(*jobs_by_id_.at(watch.job_id));
}

std::optional<absl::StatusOr<v1::WatchJobResponse>> Coordinator::News(const Entry& entry,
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
  if (watch.after_step < machine.step()) {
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

Coordinator::Entry& Coordinator::Add(JobMachine machine) {
  Entry& entry = *jobs_.emplace_back(std::make_unique<Entry>(std::move(machine)));
  jobs_by_id_[entry.machine.job().id()] = &entry;
  return entry;
}

absl::StatusOr<Coordinator::Entry*> Coordinator::Find(const std::string& job_id) {
  const auto found = jobs_by_id_.find(job_id);
  if (found != jobs_by_id_.end()) return found->second;
  return absl::NotFoundError(absl::StrCat("there is no job '", job_id, "'"));
}

v1::Job Coordinator::Describe(const Entry& entry) const {
  v1::Job job = entry.machine.job();
  *job.mutable_status() = StatusOf(entry);
  return job;
}

void Coordinator::Apply(Entry& entry, const JobMachine::Outcome& outcome, Instant now) {
  if (!outcome) return;
  Commit(entry, *outcome, now);
  if (!entry.machine.running()) Schedule();
}

void Coordinator::Commit(Entry& entry, const JobChange& change, Instant now) {
  JobMachine& machine = entry.machine;
  DieUnlessStored(store_->Update(machine.job().id(), change));
  const bool same_state = change.status.state() == machine.status().state();
  machine.Commit(change, now);
  if (change.step) entry.last_step = *change.step;
  if (change.ends_generation) entry.rendezvous.clear();
  for (const v1::JobEvent& event : change.events) {
    absl::FPrintF(stderr, "job %s, step %d: %s %s\n", machine.job().id(), event.step(),
                  v1::JobEventKind_Name(event.kind()), event.message());
  }
  if (!same_state) {
    absl::FPrintF(stderr, "job %s, generation %d, step %d: %s %s\n", machine.job().id(),
                  change.status.generation(), machine.step(),
                  v1::JobState_Name(change.status.state()), change.status.reason());
    SeatMembers(entry);
  }
  Wake(entry);
}

void Coordinator::Wait(Entry& entry, std::function<bool()> waiter) {
  if (!waiter()) entry.waiters.push_back(std::move(waiter));
}

void Coordinator::Wake(Entry& entry) {
  std::erase_if(entry.waiters, [](const std::function<bool()>& waiter) { return waiter(); });
}

}  // namespace zerod
