// How a job comes to be: from a spec, from the store, or from a request that a worker prepares.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "rpc/convert.h"
#include "server/jobs/input_check.h"
#include "server/jobs/job_machine.h"
#include "server/jobs/limits.h"

namespace zerod {
namespace {

absl::StatusOr<TrainConfig> ConfigOf(const v1::JobSpec& spec, const v1::Checkpoints& checkpoints) {
  ZEROD_RETURN_IF_ERROR(CheckSpec(spec, checkpoints));
  return ParseConfig(spec.config_json(), spec.workers());
}

}  // namespace

absl::StatusOr<JobMachine> JobMachine::Create(v1::Job job, Lease lease, Instant now) {
  JobMachine machine;
  machine.job_ = std::move(job);
  machine.lease_ = lease;
  machine.step_began_ = now;
  machine.last_save_ = now;
  if (machine.ended()) return machine;

  const v1::JobSpec& spec = machine.job_.spec();
  v1::JobStatus& status = *machine.job_.mutable_status();
  if (machine.prepared()) {
    ZEROD_ASSIGN_OR_RETURN(machine.config_, ConfigOf(spec, machine.job_.checkpoints()));
    machine.ReadDescription();
  }
  ZEROD_ASSIGN_OR_RETURN(machine.lr_journal_, LrJournal::Parse(status.lr_journal()));
  if (status.state() == v1::JOB_STATE_UNSPECIFIED) {
    status.set_state(v1::JOB_STATE_QUEUED);
    if (machine.prepared()) {
      status.set_wanted_workers(spec.workers());
      status.set_min_workers(spec.min_workers());
      ResetToNewest(machine.config_, machine.job_.checkpoints(), status);
    } else {
      const v1::JobRequest request = machine.FullRequest();
      status.set_wanted_workers(request.max_workers());
      status.set_min_workers(request.min_workers());
    }
  }
  if (machine.running()) {
    // Before the generation's first step, a rank may still be starting.
    const Rank::Phase phase =
        machine.step() > status.start_step() ? Rank::Phase::kTraining : Rank::Phase::kStarting;
    machine.ranks_.assign(status.members_size(), Rank{.phase = phase});
    machine.pace_ = Pace(status.members_size());
  }
  return machine;
}

void JobMachine::ReadDescription() {
  const JobSpec spec = FromProto(job_.spec()).value();  // CheckSpec() has read it.
  replicate_every_ = spec.replicate_every;
  stall_limit_ =
      spec.stall_seconds > 0 ? absl::Seconds(spec.stall_seconds) : absl::InfiniteDuration();
}

v1::JobRequest JobMachine::FullRequest() const {
  v1::JobRequest request = job_.request();
  if (request.max_workers() == 0) request.set_max_workers(std::max(request.min_workers(), 1));
  if (request.min_workers() == 0) request.set_min_workers(request.max_workers());
  return request;
}

JobChange JobMachine::BeginPreparing(const v1::WorkerId& worker, uint64_t task_id) const {
  JobChange change{.status = status()};
  *change.status.mutable_preparer() = worker;
  change.status.set_prepare_task(task_id);
  return change;
}

JobChange JobMachine::StopPreparing() const {
  JobChange change{.status = status()};
  change.status.clear_preparer();
  change.status.clear_prepare_task();
  return change;
}

JobChange JobMachine::PreparerLost(std::string_view cause) const {
  const int attempts = status().prepare_tries() + 1;
  if (attempts >= kMaxAttempts) {
    return Failure(absl::StatusCode::kAborted,
                   absl::StrCat(cause, ". Preparing the job was attempted ", attempts, " times"));
  }
  JobChange change = StopPreparing();
  change.status.set_prepare_tries(attempts);
  AddEvent(change, v1::JOB_EVENT_KIND_WARNING, 0, absl::StrCat("preparing again: ", cause));
  return change;
}

JobChange JobMachine::Prepared(const v1::PreparedJob& result, std::string_view device) const {
  const v1::Inheritance& inheritance = result.inheritance();
  const v1::JobRequest request = FullRequest();
  JobChange change = StopPreparing();
  v1::JobSpec& spec = change.spec.emplace(result.spec());
  spec.set_workers(request.max_workers());
  spec.set_min_workers(request.min_workers());
  if (spec.device().empty()) spec.set_device(device);
  const absl::StatusOr<TrainConfig> config = ConfigOf(spec, inheritance.checkpoints());
  absl::StatusOr<LrJournal> journal = LrJournal::Parse(inheritance.lr_journal());
  if (!config.ok() || !journal.ok()) {
    return Failure(absl::StatusCode::kInvalidArgument,
                   (config.ok() ? journal.status() : config.status()).message());
  }

  v1::JobStatus& next = change.status;
  change.checkpoints = inheritance.checkpoints();
  next.set_generation(inheritance.generation());
  next.set_recoveries(inheritance.recoveries());
  next.set_repeated_steps(inheritance.repeated_steps());
  ResetToNewest(*config, inheritance.checkpoints(), next);
  // A learning rate that was set meanwhile holds from the job's own first step.
  if (lr_journal_.size() > 0) journal->Set(next.step_state().step() + 1, lr_journal_.At(1));
  next.set_lr_journal(journal->Format());
  const auto note = [&](v1::JobEventKind kind, std::string_view text) {
    AddEvent(change, kind, next.step_state().step(), text.substr(0, kMaxMessageBytes));
  };
  note(v1::JOB_EVENT_KIND_PREPARED, result.plan());
  for (const std::string& warning : result.warnings()) note(v1::JOB_EVENT_KIND_WARNING, warning);
  if (const absl::Status fit = CheckFit(spec, next); next.resizes() > 0 && !fit.ok()) {
    next.set_wanted_workers(spec.workers());
    next.set_min_workers(spec.min_workers());
    note(v1::JOB_EVENT_KIND_WARNING, absl::StrCat("the resize is withdrawn: ", fit.message()));
  }
  if (result.has_finished()) {
    next.set_state(v1::JOB_STATE_SUCCEEDED);
    *next.mutable_result() = result.finished();
    note(v1::JOB_EVENT_KIND_SUCCEEDED, "its out folder holds the result already");
  }
  return change;
}

v1::Job JobMachine::Unprepared(v1::Job job) {
  const v1::JobStatus before = std::exchange(*job.mutable_status(), {});
  job.clear_spec();
  job.clear_checkpoints();
  v1::JobStatus& status = *job.mutable_status();
  status.set_state(before.pause_wanted() ? v1::JOB_STATE_PAUSED : v1::JOB_STATE_QUEUED);
  status.set_pause_wanted(before.pause_wanted());
  status.set_events(before.events());
  status.set_wanted_workers(before.wanted_workers());
  status.set_min_workers(before.min_workers());
  status.set_resizes(before.resizes());
  status.set_owner(before.owner());
  status.set_priority(before.priority());
  return job;
}

}  // namespace zerod
