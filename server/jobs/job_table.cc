#include "server/jobs/job_table.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/status_macros.h"
#include "google/protobuf/util/message_differencer.h"
#include "host/clock.h"
#include "rpc/conventions.h"
#include "rpc/convert.h"
#include "rpc/endpoint.h"
#include "rpc/job_status.h"
#include "server/jobs/input_check.h"
#include "server/jobs/job_view.h"
#include "server/jobs/needs.h"

namespace zerod {
namespace {

absl::Status CheckSubmission(const v1::SubmitJobRequest& request) {
  if (request.request_id().empty()) return absl::InvalidArgumentError("request_id is empty");
  ZEROD_RETURN_IF_ERROR(CheckName("request_id", request.request_id()));
  ZEROD_RETURN_IF_ERROR(CheckName("name", request.name()));
  if (request.priority() < -kHighestPriority || request.priority() > kHighestPriority) {
    return absl::InvalidArgumentError(absl::StrCat("priority must be from -", kHighestPriority,
                                                   " to ", kHighestPriority, ", not ",
                                                   request.priority()));
  }
  if (request.has_spec() == request.has_request() ||
      (request.has_request() && request.has_inheritance())) {
    return absl::InvalidArgumentError(
        "give either a request, or a spec and perhaps an inheritance");
  }
  return request.has_request() ? CheckRequest(request.request()) : absl::OkStatus();
}

bool IsSameJob(const v1::Job& job, const v1::SubmitJobRequest& request, const Principal& caller) {
  using google::protobuf::util::MessageDifferencer;
  v1::JobSpec spec = job.spec();
  if (FromProto(spec).value_or(JobSpec()).most_threads) spec.set_threads(request.spec().threads());
  if (spec.has_script()) spec.set_config_json(request.spec().config_json());
  // Compatibility: a job of release 0.1 has no owner.
  const std::string& owner = job.status().owner();
  return (owner == caller.name || (owner.empty() && IsAdministrator(caller))) &&
         job.status().priority() == request.priority() && job.name() == request.name() &&
         job.has_request() == request.has_request() &&
         (job.has_request() ? MessageDifferencer::Equals(job.request(), request.request())
                            : MessageDifferencer::Equals(spec, request.spec()));
}

v1::Job NewJob(const v1::SubmitJobRequest& request, int64_t sequence, const std::string& owner) {
  v1::Job job;
  job.set_sequence(sequence);
  job.set_id(absl::StrCat(sequence));
  job.set_request_id(request.request_id());
  job.set_name(request.name());
  job.set_submit_time(WallTime());
  job.mutable_status()->set_owner(owner);
  job.mutable_status()->set_priority(request.priority());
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

// A job's members change only with its state. `change` is left as it was.
JobUpdate WithoutMembers(const std::string& job_id, JobChange& change) {
  v1::JobStatus aside;
  const auto swap = [&] {
    aside.mutable_members()->Swap(change.status.mutable_members());
    aside.mutable_local_ranks()->Swap(change.status.mutable_local_ranks());
  };
  swap();
  JobUpdate update{job_id, change, /*keeps_members=*/true};
  swap();
  return update;
}

EndedJob AsEnded(const JobEntry& entry) {
  const v1::Job& job = entry.machine.job();
  return {OutlineOf(entry), job.has_spec() ? FolderKey(OutDirOf(job)) : ""};
}

}  // namespace

absl::Status JobTable::Restore() {
  const JobStore& store = commits_.store();
  ZEROD_ASSIGN_OR_RETURN(last_sequence_, store.ReadLastSequence());
  ZEROD_ASSIGN_OR_RETURN(const bool from_backup, store.IsBackup());
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::Job> jobs, store.ReadOpenJobs());
  for (v1::Job& job : jobs) ZEROD_RETURN_IF_ERROR(Restore(std::move(job), from_backup));
  if (from_backup) commits_.Add(BackupMark{false});
  return absl::OkStatus();
}

absl::Status JobTable::Restore(v1::Job job, bool from_backup) {
  last_sequence_ = std::max(last_sequence_, job.sequence());
  const bool is_stale = from_backup && !HasEnded(job.status().state());
  if (is_stale && job.has_request()) {
    job = JobMachine::Unprepared(std::move(job));
    commits_.Add(job);
  }
  absl::Status refusal = JobMachine::Create(job, lease_, SteadyNow()).status();
  if (is_stale && !job.has_request())
    refusal =
        absl::AbortedError("the coordinator was restored from a backup: submit the job again");
  // A job that this release cannot run fails alone. An ended one is taken as it is.
  if (!refusal.ok()) job.mutable_status()->set_state(v1::JOB_STATE_FAILED);
  ZEROD_ASSIGN_OR_RETURN(JobMachine machine,
                         JobMachine::Create(std::move(job), lease_, SteadyNow()));
  JobEntry& entry = Add(std::move(machine));
  ReadLastStep(entry);
  if (!refusal.ok()) {
    Commit(entry, entry.machine.Failure(refusal.code(), refusal.message()), SteadyNow());
  } else if (is_stale) {
    JobChange change{entry.machine.status()};
    entry.machine.Note(
        change, v1::JOB_EVENT_KIND_WARNING,
        "the coordinator was restored from a backup. The job goes on from what its --out holds");
    change.ends_generation = true;
    Commit(entry, std::move(change), SteadyNow());
  } else if (entry.machine.ended()) {
    File(entry);
  }
  return absl::OkStatus();
}

absl::StatusOr<JobEntry*> JobTable::FindRequest(const std::string& request_id) {
  if (const auto loaded = by_request_id_.find(request_id); loaded != by_request_id_.end())
    return loaded_.at(loaded->second).get();
  ZEROD_ASSIGN_OR_RETURN(const std::string id, commits_.store().FindRequest(request_id));
  return Find(id);
}

absl::StatusOr<JobEntry*> JobTable::Submit(const v1::SubmitJobRequest& request,
                                           const Principal& caller) {
  ZEROD_RETURN_IF_ERROR(CheckSubmission(request));
  if (absl::StatusOr<JobEntry*> same = FindRequest(request.request_id());
      !absl::IsNotFound(same.status())) {
    if (!same.ok() || IsSameJob((*same)->machine.job(), request, caller)) return same;
    return absl::AlreadyExistsError(absl::StrCat("request_id '", request.request_id(),
                                                 "' was used for job ", (*same)->id(),
                                                 ", which differs"));
  }
  if (std::ssize(active_) >= max_queue_) {
    return absl::ResourceExhaustedError(absl::StrCat("the queue is full: ", active_.size(),
                                                     " jobs have not ended, and --max-queue is ",
                                                     max_queue_, ". Wait for one, or cancel one"));
  }
  v1::Job job = NewJob(request, last_sequence_ + 1, caller.name);
  ZEROD_ASSIGN_OR_RETURN(*job.mutable_replica_key(), RandomToken());
  ZEROD_ASSIGN_OR_RETURN(JobMachine machine,
                         JobMachine::Create(std::move(job), lease_, SteadyNow()));
  ZEROD_RETURN_IF_ERROR(folders_.CheckMayUse(machine.job(), caller));
  ZEROD_RETURN_IF_ERROR(request.has_spec()
                            ? folders_.CheckOutputsAreFree(request.spec(), "")
                            : folders_.CheckNobodyWrites(OutDirOf(machine.job()), ""));
  ++last_sequence_;
  commits_.Add(machine.job());
  return &Add(std::move(machine));
}

JobEntry& JobTable::Add(JobMachine machine) {
  const int64_t sequence = machine.job().sequence();
  JobEntry& entry = *(loaded_[sequence] = std::make_shared<JobEntry>(std::move(machine)));
  by_request_id_[entry.machine.job().request_id()] = sequence;
  (entry.machine.ended() ? ended_ : active_)[sequence] = &entry;
  if (!entry.machine.ended()) active_by_name_[entry.machine.job().name()][sequence] = &entry;
  folders_.Update(entry.machine.job());
  return entry;
}

void JobTable::Commit(JobEntry& entry, JobChange change, Instant now) {
  if (entry.deleted) return;
  JobMachine& machine = entry.machine;
  Stamp(change, WallTime());
  const bool same_state = change.status.state() == machine.status().state();
  // First, so that the lines of the log wait for it.
  commits_.Add(same_state ? WithoutMembers(entry.id(), change) : JobUpdate{entry.id(), change});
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
  if (change.spec || machine.ended()) folders_.Update(machine.job());
  if (machine.ended()) File(entry);
  for (const v1::JobEvent& event : change.events) {
    commits_.Log(absl::StrFormat("job %s, step %d: %s %s%s", entry.id(), event.step(),
                                 v1::JobEventKind_Name(event.kind()), event.message(),
                                 event.user().empty() ? "" : " (" + event.user() + ")"));
  }
  if (same_state) return;
  commits_.Log(absl::StrFormat("job %s, generation %d, step %d: %s", entry.id(),
                               change.status.generation(), machine.step(),
                               v1::JobState_Name(change.status.state())));
  entry.waits_for.clear();
  entry.is_owners_next = false;
  entry.next_for = absl::ZeroDuration();
}

void JobTable::File(JobEntry& entry) {
  ended_.insert(active_.extract(entry.sequence()));
  JobsBySequence& namesakes = active_by_name_[entry.machine.job().name()];
  namesakes.erase(entry.sequence());
  if (namesakes.empty()) active_by_name_.erase(entry.machine.job().name());
  commits_.Add(AsEnded(entry));
  entry.written_in = commits_.latest_group();
}

void JobTable::Delete(JobEntry& entry) {
  if (std::exchange(entry.deleted, true)) return;
  by_request_id_.erase(entry.machine.job().request_id());
  commits_.Add(RemovedJob{AsEnded(entry), last_sequence_});
  entry.written_in = commits_.latest_group();
  entry.watchers.Wake();
}

void JobTable::DeleteEndedBefore(double time) {
  constexpr size_t kAtATime = 20;  // Steps wait meanwhile.
  const auto ids = commits_.store().ListEndedBefore(time, kAtATime);
  for (const std::string& id : ids.value_or(std::vector<std::string>())) {
    if (const absl::StatusOr<JobEntry*> entry = Find(id); entry.ok()) {
      Delete(**entry);
      commits_.Log(absl::StrCat("job ", id, " is deleted, by --keep-ended"));
    }
  }
}

void JobTable::Unload() {
  std::erase_if(ended_, [this](const auto& ended) {
    const auto [sequence, entry] = ended;
    if (loaded_.at(sequence).use_count() > 1 || entry->written_in > commits_.durable_group())
      return false;
    if (!entry->deleted) by_request_id_.erase(entry->machine.job().request_id());
    loaded_.erase(sequence);
    return true;
  });
}

absl::StatusOr<JobEntry*> JobTable::Find(std::string_view job_id) {
  int64_t sequence = 0;
  const auto loaded = absl::SimpleAtoi(job_id, &sequence) ? loaded_.find(sequence) : loaded_.end();
  if (loaded != loaded_.end() && loaded->second->id() == job_id && !loaded->second->deleted)
    return loaded->second.get();
  if (loaded != loaded_.end() || sequence < 1)
    return absl::NotFoundError(absl::StrCat("there is no job '", job_id, "'"));
  ZEROD_ASSIGN_OR_RETURN(v1::Job job, commits_.store().ReadJob(job_id));
  ZEROD_ASSIGN_OR_RETURN(JobMachine machine,
                         JobMachine::Create(std::move(job), lease_, SteadyNow()));
  JobEntry& entry = Add(std::move(machine));
  ReadLastStep(entry);
  return &entry;
}

absl::StatusOr<JobEntry*> JobTable::Find(std::string_view job, const Principal& caller) {
  if (std::ranges::all_of(job, absl::ascii_isdigit) || !CheckName("", job).ok()) return Find(job);
  for (const std::string& owner : {caller.name, std::string()}) {
    for (const bool only_active : {true, false}) {
      ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::Job> named,
                             List({.owner = owner, .name = std::string(job)}, only_active,
                                  last_sequence_, only_active ? 2 : 1));
      if (named.size() == 1) return Find(named[0].id());
      if (named.empty()) continue;
      return absl::InvalidArgumentError(absl::StrCat("jobs ", named[1].id(), " and ", named[0].id(),
                                                     " are both named '", job, "': give an id"));
    }
  }
  return absl::NotFoundError(absl::StrCat("there is no job '", job, "'"));
}

absl::StatusOr<std::vector<v1::Job>> JobTable::List(const JobFilter& filter, bool only_active,
                                                    int64_t newest, size_t limit) const {
  const bool any_state = filter.state == v1::JOB_STATE_UNSPECIFIED;
  std::vector<v1::Job> jobs;
  const auto add = [&](const JobsBySequence& entries) {
    const size_t most = jobs.size() + limit;
    for (auto next = std::reverse_iterator(entries.upper_bound(newest));
         next != entries.rend() && jobs.size() < most; ++next) {
      const JobEntry& entry = *next->second;
      if (!entry.deleted && (any_state || entry.machine.status().state() == filter.state) &&
          (filter.owner.empty() || entry.owner() == filter.owner) &&
          (filter.name.empty() || entry.machine.job().name() == filter.name)) {
        jobs.push_back(OutlineOf(entry));
      }
    }
  };
  if (filter.name.empty()) {
    add(active_);
  } else if (const auto named = active_by_name_.find(filter.name); named != active_by_name_.end()) {
    add(named->second);
  }
  if (!only_active && (any_state || HasEnded(filter.state))) {
    // The store may be behind for those that are loaded.
    add(ended_);
    const size_t deleted = std::ranges::count_if(std::views::values(ended_), &JobEntry::deleted);
    ZEROD_ASSIGN_OR_RETURN(std::vector<v1::Job> stored,
                           commits_.store().ListEnded(filter, newest, limit + deleted));
    for (v1::Job& job : stored) {
      if (!ended_.contains(job.sequence())) jobs.push_back(std::move(job));
    }
  }
  std::ranges::sort(jobs, std::greater(), &v1::Job::sequence);
  jobs.resize(std::min(jobs.size(), limit));
  return jobs;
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

}  // namespace zerod
