#include "server/jobs/job_table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/one_line.h"
#include "core/status_macros.h"
#include "google/protobuf/util/message_differencer.h"
#include "host/clock.h"
#include "rpc/convert.h"
#include "rpc/endpoint.h"
#include "server/jobs/input_check.h"
#include "server/jobs/needs.h"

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
  if (FromProto(spec).value_or(JobSpec()).most_threads) spec.set_threads(request.spec().threads());
  if (spec.has_script()) spec.set_config_json(request.spec().config_json());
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
  job.mutable_status()->set_repeated_steps(request.inheritance().repeated_steps());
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

absl::Status JobTable::Restore(v1::Job job) {
  const absl::Status refusal = JobMachine::Create(job, lease_, SteadyNow()).status();
  // A job that this release cannot run fails alone. An ended one is taken as it is.
  if (!refusal.ok()) job.mutable_status()->set_state(v1::JOB_STATE_FAILED);
  ZEROD_ASSIGN_OR_RETURN(JobMachine machine,
                         JobMachine::Create(std::move(job), lease_, SteadyNow()));
  JobEntry& entry = Add(std::move(machine));
  if (!refusal.ok()) {
    Commit(entry, entry.machine.Failure(refusal.code(), refusal.message()), SteadyNow());
  }
  ReadLastStep(entry);
  return absl::OkStatus();
}

absl::StatusOr<JobEntry*> JobTable::Submit(const v1::SubmitJobRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckSubmission(request));
  if (const auto same = by_request_id_.find(request.request_id()); same != by_request_id_.end()) {
    if (IsSameJob(same->second->machine.job(), request)) return same->second;
    return absl::AlreadyExistsError(absl::StrCat("request_id '", request.request_id(),
                                                 "' was used for job ", same->second->id(),
                                                 ", which differs"));
  }
  if (std::ssize(active_) >= max_queue_) {
    return absl::ResourceExhaustedError(absl::StrCat("the queue is full: ", active_.size(),
                                                     " jobs have not ended, and --max-queue is ",
                                                     max_queue_, ". Wait for one, or cancel one"));
  }
  const int64_t sequence = jobs_.empty() ? 1 : jobs_.back().machine.job().sequence() + 1;
  v1::Job job = NewJob(request, sequence, WallTime());
  ZEROD_ASSIGN_OR_RETURN(*job.mutable_replica_key(), RandomToken());
  ZEROD_ASSIGN_OR_RETURN(JobMachine machine,
                         JobMachine::Create(std::move(job), lease_, SteadyNow()));
  ZEROD_RETURN_IF_ERROR(request.has_spec() ? CheckOutputsAreFree(request.spec(), nullptr)
                                           : CheckNobodyWrites(OutDirOf(machine.job()), nullptr));
  commits_.Add(machine.job());
  return &Add(std::move(machine));
}

JobEntry& JobTable::Add(JobMachine machine) {
  JobEntry& entry = jobs_.emplace_back(JobEntry{.machine = std::move(machine)});
  by_id_[entry.id()] = &entry;
  by_request_id_[entry.machine.job().request_id()] = &entry;
  if (!entry.machine.ended()) active_.push_back(&entry);
  return entry;
}

void JobTable::Commit(JobEntry& entry, JobChange change, Instant now) {
  JobMachine& machine = entry.machine;
  Stamp(change, WallTime());
  // First, so that the lines of the log wait for it.
  commits_.Add(JobUpdate{entry.id(), change});
  const bool same_state = change.status.state() == machine.status().state();
  // To prepare is other work than to train, and whoever resumes a job may have mended something.
  if ((change.spec && !machine.prepared()) ||
      (!same_state && machine.status().state() == v1::JOB_STATE_PAUSED)) {
    entry.refusals = {};
    entry.hosts_without_files.clear();
  }
  if (change.step) entry.hosts_without_files.clear();
  machine.Commit(change, now);
  if (change.step) entry.last_step = *std::move(change.step);
  if (change.drops_later_steps()) ReadLastStep(entry);
  for (const v1::JobEvent& event : change.events) {
    commits_.Log(absl::StrFormat("job %s, step %d: %s %s", entry.id(), event.step(),
                                 v1::JobEventKind_Name(event.kind()), OneLine(event.message())));
  }
  if (same_state) return;
  commits_.Log(absl::StrFormat("job %s, generation %d, step %d: %s", entry.id(),
                               change.status.generation(), machine.step(),
                               v1::JobState_Name(change.status.state())));
  entry.waits_for.clear();
  if (machine.ended()) std::erase(active_, &entry);
}

absl::StatusOr<JobEntry*> JobTable::Find(const std::string& job_id) const {
  const auto found = by_id_.find(job_id);
  if (found != by_id_.end()) return found->second;
  return absl::NotFoundError(absl::StrCat("there is no job '", job_id, "'"));
}

void JobTable::ReadLastStep(JobEntry& entry) const {
  // An error shows when a watcher or a rank asks for that step.
  const std::vector<v1::StepRecord> steps =
      commits_.ReadSteps(entry.id(), std::max<int64_t>(entry.machine.step() - 1, 0), 1)
          .value_or(std::vector<v1::StepRecord>());
  entry.last_step = steps.empty() ? v1::StepRecord() : steps[0];
}

absl::StatusOr<v1::StepRecord> JobTable::DecidedStep(const JobEntry& entry, const v1::RankId& id,
                                                     int64_t step) const {
  const JobMachine& machine = entry.machine;
  ZEROD_RETURN_IF_ERROR(machine.CheckCurrent(id));
  if (step <= machine.status().start_step() || step > machine.step()) {
    return absl::FailedPreconditionError(
        absl::StrCat("generation ", id.generation(), " has not decided step ", step));
  }
  if (entry.last_step.decision().next().step() == step) return entry.last_step;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::StepRecord> steps,
                         commits_.ReadSteps(entry.id(), step - 1, 1));
  if (!steps.empty() && steps[0].decision().next().step() == step) return steps[0];
  return absl::InternalError(absl::StrCat("step ", step, " is missing from the job store"));
}

absl::Status JobTable::CheckNobodyWrites(const std::string& path, const JobEntry* own) const {
  for (const JobEntry* entry : active_) {
    if (entry == own) continue;
    const v1::Job& job = entry->machine.job();
    for (const std::string* other : {&OutDirOf(job), &job.spec().trace_file()}) {
      if (other->empty() || !(IsWithin(path, *other) || IsWithin(*other, path))) continue;
      return absl::FailedPreconditionError(absl::StrCat("job ", job.id(),
                                                        " has not ended and writes to ", *other,
                                                        ", so no other job can use ", path));
    }
  }
  return absl::OkStatus();
}

absl::Status JobTable::CheckOutputsAreFree(const v1::JobSpec& spec, const JobEntry* own) const {
  ZEROD_RETURN_IF_ERROR(CheckNobodyWrites(spec.out_dir(), own));
  return spec.trace_file().empty() ? absl::OkStatus() : CheckNobodyWrites(spec.trace_file(), own);
}

absl::Status JobTable::CheckNobodyReads(const std::string& folder) const {
  for (const JobEntry* entry : active_) {
    const v1::Job& job = entry->machine.job();
    std::vector<std::string> inputs = Needs::Of(job).reads;
    inputs.insert(inputs.end(), {job.spec().model_dir(), job.request().model()});
    for (const std::string& input : inputs) {
      if (!IsWithin(input, folder)) continue;
      return absl::FailedPreconditionError(absl::StrCat("job ", job.id(),
                                                        " has not ended and reads ", input,
                                                        ", so no export can replace ", folder));
    }
  }
  return absl::OkStatus();
}

}  // namespace zerod
