#include "server/coordinator.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

// After a failed write, nothing more can be promised, not even that the job failed. Ending the
// process tells every caller at once, and leaves the last synced state in force.
void DieUnlessStored(const absl::Status& status) {
  if (status.ok()) return;
  absl::FPrintF(stderr, "zerod-server: cannot write %s\n", status.message());
  std::_Exit(1);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Create(std::unique_ptr<JobStore> store,
                                                                 Lease lease) {
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::Job> jobs, store->ReadJobs());
  std::unique_ptr<Coordinator> coordinator(new Coordinator(std::move(store), lease));
  const absl::MutexLock lock(coordinator->mutex_);
  for (v1::Job& job : jobs) {
    ZEROD_ASSIGN_OR_RETURN(JobMachine machine, JobMachine::Create(std::move(job), lease, Now()));
    coordinator->SeatMembers(coordinator->Add(std::move(machine)));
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
    if (job.spec().SerializeAsString() != request.spec().SerializeAsString() ||
        job.fingerprints().SerializeAsString() != request.fingerprints().SerializeAsString()) {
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
  *job.mutable_fingerprints() = request.fingerprints();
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

absl::StatusOr<std::shared_ptr<Coordinator::Watch>> Coordinator::Open(
    const v1::WatchJobRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(const Entry* entry, Find(request.job_id()));
  if (request.after_step() < 0 || request.after_step() > entry->machine.step()) {
    return absl::OutOfRangeError(absl::StrCat("after_step is ", request.after_step(),
                                              ", but the job is at step ", entry->machine.step()));
  }
  return std::make_shared<Watch>(request.job_id(), request.after_step());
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
  if (watch.closed) return absl::CancelledError("the watcher has left");
  const JobMachine& machine = entry.machine;
  v1::WatchJobResponse response;
  if (watch.after_step < machine.step()) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::StepRecord> steps,
                           store_->ReadSteps(watch.job_id, watch.after_step, kStepsInAMessage));
    if (steps.empty()) return absl::DataLossError("steps are missing from the job store");
    response.mutable_steps()->Assign(steps.begin(), steps.end());
    watch.after_step = steps.back().decision().next().step();
    if (watch.after_step < machine.step()) return response;
  }
  *response.mutable_status() = StatusOf(entry);
  std::string status = response.status().SerializeAsString();
  if (status == watch.sent_status) {
    if (machine.queued() || machine.running()) return std::nullopt;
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
  DieUnlessStored(
      store_->Update(machine.job().id(), change.status, change.step ? &*change.step : nullptr));
  const bool same_generation = change.status.state() == machine.status().state() &&
                               change.status.generation() == machine.status().generation();
  machine.Commit(change, now);
  if (change.step) entry.last_decision = change.step->decision();
  if (!same_generation) {
    absl::FPrintF(stderr, "job %s, generation %d, step %d: %s %s\n", machine.job().id(),
                  change.status.generation(), machine.step(),
                  v1::JobState_Name(change.status.state()), change.status.reason());
    entry.rendezvous.clear();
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
