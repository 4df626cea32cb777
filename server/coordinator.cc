// The coordinator's jobs: how they come, what people ask of them, and how a change is stored.

#include "server/coordinator.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/job_bounds.h"
#include "core/one_line.h"
#include "core/status_macros.h"
#include "google/protobuf/util/message_differencer.h"
#include "host/clock.h"
#include "server/jobs/input_check.h"

namespace zerod {
namespace {

absl::Status CheckSubmission(const v1::SubmitJobRequest& request) {
  if (request.request_id().empty()) return absl::InvalidArgumentError("request_id is empty");
  ZEROD_RETURN_IF_ERROR(CheckName("request_id", request.request_id()));
  ZEROD_RETURN_IF_ERROR(CheckName("name", request.name()));
  if (request.has_spec() == request.has_request() ||
      (request.has_request() && request.has_inheritance())) {
    return absl::InvalidArgumentError(
        "give either a request, or a spec and perhaps an inheritance");
  }
  return request.has_request() ? CheckRequest(request.request()) : absl::OkStatus();
}

bool IsSameJob(const v1::Job& job, const v1::SubmitJobRequest& request) {
  using google::protobuf::util::MessageDifferencer;
  v1::JobSpec spec = job.spec();
  if (spec.description().contains(kMostThreadsKey)) spec.set_threads(request.spec().threads());
  return job.name() == request.name() && job.has_request() == request.has_request() &&
         (job.has_request() ? MessageDifferencer::Equals(job.request(), request.request())
                            : MessageDifferencer::Equals(spec, request.spec()));
}

v1::Job NewJob(const v1::SubmitJobRequest& request, int64_t sequence, double time) {
  v1::Job job;
  job.set_sequence(sequence);
  job.set_id(absl::StrCat(sequence));
  job.set_request_id(request.request_id());
  job.set_name(request.name());
  job.set_submit_time(time);
  if (request.has_request()) {
    *job.mutable_request() = request.request();
    return job;
  }
  *job.mutable_spec() = request.spec();
  *job.mutable_checkpoints() = request.inheritance().checkpoints();
  job.mutable_status()->set_generation(request.inheritance().generation());
  job.mutable_status()->set_recoveries(request.inheritance().recoveries());
  job.mutable_status()->set_lr_journal(request.inheritance().lr_journal());
  return job;
}

// The state machine has no calendar.
void Stamp(JobChange& change, double time) {
  if (change.step) change.step->set_time(time);
  for (v1::JobEvent& event : change.events) {
    event.set_time(time);
    switch (event.kind()) {
      case v1::JOB_EVENT_KIND_STARTED:
        if (change.status.start_time() == 0) change.status.set_start_time(time);
        break;
      case v1::JOB_EVENT_KIND_SAVED:
        change.checkpoints.value().mutable_kept()->rbegin()->set_time(time);
        break;
      case v1::JOB_EVENT_KIND_SUCCEEDED:
      case v1::JOB_EVENT_KIND_FAILED:
      case v1::JOB_EVENT_KIND_CANCELLED:
        change.status.set_end_time(time);
        break;
      default:
        break;
    }
  }
}

}  // namespace

// After a failed write, nothing more can be promised, not even that the job failed. Ending the
// process tells every caller at once, and leaves the last synced state in force.
void Coordinator::DieUnlessStored(const absl::Status& status) {
  if (status.ok()) return;
  absl::FPrintF(stderr, "zerod-server: cannot write %s\n", status.message());
  std::_Exit(1);
}

absl::Status Coordinator::ReportedError(int code, std::string_view message) {
  const bool known = code > 0 && code <= static_cast<int>(absl::StatusCode::kUnauthenticated);
  return {known ? absl::StatusCode{code} : absl::StatusCode::kUnknown,
          message.substr(0, kMaxMessageBytes)};
}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Create(std::unique_ptr<JobStore> store,
                                                                 Lease lease, int max_queue) {
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::Job> jobs, store->ReadJobs());
  std::unique_ptr<Coordinator> coordinator(new Coordinator(std::move(store), lease, max_queue));
  const absl::MutexLock lock(coordinator->mutex_);
  for (v1::Job& job : jobs) ZEROD_RETURN_IF_ERROR(coordinator->Restore(std::move(job)));
  coordinator->Schedule();
  return coordinator;
}

Coordinator::Coordinator(std::unique_ptr<JobStore> store, Lease lease, int max_queue)
    : lease_(lease), max_queue_(max_queue), store_(std::move(store)), last_tick_(SteadyNow()) {}

double Coordinator::WallTime() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

absl::Status Coordinator::Restore(v1::Job job) {
  const absl::Status refusal = JobMachine::Create(job, lease_, SteadyNow()).status();
  // A job that this release cannot run fails alone. An ended one is taken as it is.
  if (!refusal.ok()) job.mutable_status()->set_state(v1::JOB_STATE_FAILED);
  ZEROD_ASSIGN_OR_RETURN(JobMachine machine,
                         JobMachine::Create(std::move(job), lease_, SteadyNow()));
  JobEntry& entry = Add(std::move(machine));
  if (!refusal.ok()) Commit(entry, entry.machine.Failure(refusal.code(), refusal.message()));
  ZEROD_ASSIGN_OR_RETURN(entry.rendezvous, store_->ReadRendezvous(entry.machine.job().id()));
  ReadLastStep(entry);
  if (entry.machine.running()) SeatMembers(entry);
  if (entry.machine.status().has_preparer()) AddPrepareTask(entry);
  return absl::OkStatus();
}

absl::StatusOr<v1::SubmitJobResponse> Coordinator::SubmitJob(const v1::SubmitJobRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckSubmission(request));
  const absl::MutexLock lock(mutex_);
  v1::SubmitJobResponse response;
  if (const auto same = jobs_by_request_.find(request.request_id());
      same != jobs_by_request_.end()) {
    const v1::Job& job = same->second->machine.job();
    if (!IsSameJob(job, request)) {
      return absl::AlreadyExistsError(absl::StrCat("request_id '", request.request_id(),
                                                   "' was used for job ", job.id(),
                                                   ", which differs"));
    }
    *response.mutable_job() = Describe(*same->second);
    return response;
  }
  if (std::ssize(active_) >= max_queue_) {
    return absl::ResourceExhaustedError(absl::StrCat("the queue is full: ", active_.size(),
                                                     " jobs have not ended, and --max-queue is ",
                                                     max_queue_, ". Wait for one, or cancel one"));
  }
  const int64_t sequence = jobs_.empty() ? 1 : jobs_.back()->machine.job().sequence() + 1;
  ZEROD_ASSIGN_OR_RETURN(
      JobMachine machine,
      JobMachine::Create(NewJob(request, sequence, WallTime()), lease_, SteadyNow()));
  ZEROD_RETURN_IF_ERROR(request.has_spec() ? CheckOutputsAreFree(request.spec(), nullptr)
                                           : CheckOutDirIsFree(OutDirOf(machine.job()), nullptr));
  DieUnlessStored(store_->AddJob(machine.job()));
  const JobEntry& entry = Add(std::move(machine));
  Schedule();
  *response.mutable_job() = Describe(entry);
  return response;
}

absl::Status Coordinator::CheckOutDirIsFree(const std::string& out_dir, const JobEntry* own) const {
  for (const JobEntry* entry : active_) {
    if (entry == own) continue;
    const v1::Job& job = entry->machine.job();
    for (const std::string* other : {&OutDirOf(job), &job.spec().trace_file()}) {
      if (other->empty() || !(IsWithin(out_dir, *other) || IsWithin(*other, out_dir))) continue;
      return absl::FailedPreconditionError(absl::StrCat("job ", job.id(),
                                                        " has not ended and writes to ", *other,
                                                        ", so no other job can use ", out_dir));
    }
  }
  return absl::OkStatus();
}

absl::Status Coordinator::CheckOutputsAreFree(const v1::JobSpec& spec, const JobEntry* own) const {
  ZEROD_RETURN_IF_ERROR(CheckOutDirIsFree(spec.out_dir(), own));
  return spec.trace_file().empty() ? absl::OkStatus() : CheckOutDirIsFree(spec.trace_file(), own);
}

template <typename Response>
absl::StatusOr<Response> Coordinator::Wish(
    const std::string& job_id,
    const std::function<absl::StatusOr<Outcome>(const JobMachine&)>& wish) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(job_id));
  ZEROD_ASSIGN_OR_RETURN(Outcome outcome, wish(entry->machine));
  if (outcome) {
    Commit(*entry, *std::move(outcome));
    Schedule();
  }
  Response response;
  *response.mutable_status() = StatusOf(*entry);
  return response;
}

absl::StatusOr<v1::SaveJobResponse> Coordinator::SaveJob(const v1::SaveJobRequest& request) {
  return Wish<v1::SaveJobResponse>(request.job_id(), &JobMachine::Save);
}

absl::StatusOr<v1::ResizeJobResponse> Coordinator::ResizeJob(const v1::ResizeJobRequest& request) {
  return Wish<v1::ResizeJobResponse>(request.job_id(), [&](const JobMachine& machine) {
    return machine.Resize(request.workers(), request.min_workers());
  });
}

absl::StatusOr<v1::PauseJobResponse> Coordinator::PauseJob(const v1::PauseJobRequest& request) {
  return Wish<v1::PauseJobResponse>(request.job_id(), &JobMachine::Pause);
}

absl::StatusOr<v1::ResumeJobResponse> Coordinator::ResumeJob(const v1::ResumeJobRequest& request) {
  return Wish<v1::ResumeJobResponse>(request.job_id(), &JobMachine::Resume);
}

absl::StatusOr<v1::CancelJobResponse> Coordinator::CancelJob(const v1::CancelJobRequest& request) {
  return Wish<v1::CancelJobResponse>(request.job_id(), &JobMachine::Cancel);
}

absl::StatusOr<v1::SetLearningRateResponse> Coordinator::SetLearningRate(
    const v1::SetLearningRateRequest& request) {
  if (!request.has_lr() && !request.follow_schedule()) {
    return absl::InvalidArgumentError("give lr, or follow_schedule");
  }
  ZEROD_ASSIGN_OR_RETURN(
      v1::SetLearningRateResponse response,
      Wish<v1::SetLearningRateResponse>(request.job_id(), [&](const JobMachine& machine) {
        return machine.SetLearningRate(request.has_lr() ? LrJournal::Value(request.lr())
                                                        : std::nullopt);
      }));
  response.set_step(response.status().step_state().step() + 1);
  return response;
}

JobEntry& Coordinator::Add(JobMachine machine) {
  JobEntry& entry = *jobs_.emplace_back(std::make_unique<JobEntry>(std::move(machine)));
  jobs_by_id_[entry.machine.job().id()] = &entry;
  jobs_by_request_[entry.machine.job().request_id()] = &entry;
  if (!entry.machine.ended()) active_.push_back(&entry);
  return entry;
}

absl::StatusOr<JobEntry*> Coordinator::Find(const std::string& job_id) {
  const auto found = jobs_by_id_.find(job_id);
  if (found != jobs_by_id_.end()) return found->second;
  return absl::NotFoundError(absl::StrCat("there is no job '", job_id, "'"));
}

void Coordinator::Apply(JobEntry& entry, Outcome outcome, Instant now) {
  if (!outcome) return;
  Commit(entry, *std::move(outcome), now);
  if (!entry.machine.running()) Schedule();
}

void Coordinator::Commit(JobEntry& entry, JobChange change, Instant now) {
  JobMachine& machine = entry.machine;
  Stamp(change, WallTime());
  DieUnlessStored(store_->Update(machine.job().id(), change));
  const bool same_state = change.status.state() == machine.status().state();
  // To prepare is other work than to train, and whoever resumes a job may have mended something.
  if ((change.spec && !machine.prepared()) ||
      (!same_state && machine.status().state() == v1::JOB_STATE_PAUSED)) {
    entry.refusals.clear();
    entry.refusal_terms.clear();
  }
  machine.Commit(change, now);
  if (change.step) entry.last_step = *change.step;
  for (const v1::JobEvent& event : change.events) {
    absl::FPrintF(stderr, "job %s, step %d: %s %s\n", machine.job().id(), event.step(),
                  v1::JobEventKind_Name(event.kind()), OneLine(event.message()));
  }
  if (change.ends_generation) {
    entry.rendezvous.clear();
    ReadLastStep(entry);
  }
  if (change.ends_generation || machine.ended()) DropTasksOfPastGeneration(entry);
  if (!same_state) {
    absl::FPrintF(stderr, "job %s, generation %d, step %d: %s\n", machine.job().id(),
                  change.status.generation(), machine.step(),
                  v1::JobState_Name(change.status.state()));
    entry.waits_for.clear();
    SeatMembers(entry);
    if (machine.ended()) std::erase(active_, &entry);
  }
  entry.ranks.Wake();
  // Otherwise Schedule() follows, and finds what the job waits for.
  if (machine.running() || machine.ended()) entry.watchers.Wake();
}

void Coordinator::ReadLastStep(JobEntry& entry) const {
  const int64_t step = entry.machine.step();
  // An error shows when a watcher or a rank asks for that step.
  const std::vector<v1::StepRecord> steps =
      store_->ReadSteps(entry.machine.job().id(), std::max<int64_t>(step - 1, 0), 1)
          .value_or(std::vector<v1::StepRecord>());
  entry.last_step = steps.empty() ? v1::StepRecord() : steps[0];
}

}  // namespace zerod
