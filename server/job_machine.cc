#include "server/job_machine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "proto/convert.h"

namespace zerod {
namespace {

absl::Status CheckSpec(const v1::JobSpec& proto) {
  ZEROD_ASSIGN_OR_RETURN(const JobSpec spec, FromProto(proto));
  for (const auto& [name, count] : {std::pair<std::string_view, int64_t>{"steps", spec.steps},
                                    {"row_limit", spec.row_limit.value_or(1)},
                                    {"workers", spec.workers},
                                    {"threads", spec.threads},
                                    {"keep_checkpoints", spec.keep_checkpoints}}) {
    if (count < 1) {
      return absl::InvalidArgumentError(absl::StrCat(name, " must be at least 1, not ", count));
    }
  }
  if (spec.checkpoint_every < 0 || !std::isfinite(spec.checkpoint_seconds) ||
      spec.checkpoint_seconds < 0) {
    return absl::InvalidArgumentError("checkpoint_every and checkpoint_seconds must be 0 or more");
  }
  for (const auto& [name, path] :
       {std::pair<std::string_view, std::string_view>{"model_dir", spec.model_dir},
        {"token_cache", spec.token_cache},
        {"out_dir", spec.out_dir}}) {
    if (!path.starts_with('/')) {
      return absl::InvalidArgumentError(
          absl::StrCat(name, " must be an absolute path, not '", path, "'"));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckCheckpoints(const v1::Job& job) {
  int64_t before = 0;
  for (const v1::Checkpoint& checkpoint : job.checkpoints().kept()) {
    const int64_t step = checkpoint.step_state().step();
    if (step <= before || step > job.spec().steps() || !checkpoint.path().starts_with('/')) {
      return absl::InvalidArgumentError(
          absl::StrCat("checkpoints need absolute paths and rising steps within the job's: not '",
                       checkpoint.path(), "' at step ", step));
    }
    before = step;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<JobMachine> JobMachine::Create(v1::Job job, Lease lease, Instant now) {
  JobMachine machine;
  machine.job_ = std::move(job);
  machine.lease_ = lease;
  machine.step_began_ = now;
  machine.last_save_ = now;
  const v1::JobSpec& spec = machine.job_.spec();
  const bool is_new = machine.status().state() == v1::JOB_STATE_UNSPECIFIED;
  if (!machine.ended()) {
    ZEROD_RETURN_IF_ERROR(CheckSpec(spec));
    ZEROD_RETURN_IF_ERROR(CheckCheckpoints(machine.job_));
    ZEROD_ASSIGN_OR_RETURN(machine.config_, ParseConfig(spec.config_json(), spec.workers()));
  }
  if (is_new) {
    v1::JobStatus& status = *machine.job_.mutable_status();
    status.set_state(v1::JOB_STATE_QUEUED);
    status.set_wanted_workers(spec.workers());
    machine.StandAtNewest(machine.job_.checkpoints(), status);
  }
  if (machine.running()) {
    // Before the generation's first step, a rank may still be starting.
    const Rank::Phase phase = machine.step() > machine.status().start_step()
                                  ? Rank::Phase::kTraining
                                  : Rank::Phase::kStarting;
    machine.ranks_.assign(machine.status().members_size(), Rank{.phase = phase});
  }
  return machine;
}

bool JobMachine::ended() const {
  return status().state() == v1::JOB_STATE_SUCCEEDED || status().state() == v1::JOB_STATE_FAILED;
}

v1::Assignment JobMachine::AssignmentFor(int rank) const {
  v1::Assignment assignment;
  assignment.mutable_rank()->set_job_id(job_.id());
  assignment.mutable_rank()->set_generation(status().generation());
  assignment.mutable_rank()->set_rank(rank);
  assignment.set_threads(job_.spec().threads());
  assignment.set_log_path(LogPath(rank));
  assignment.add_paths(job_.spec().model_dir());
  assignment.add_paths(job_.spec().token_cache());
  assignment.add_paths(job_.spec().out_dir());
  return assignment;
}

absl::Status JobMachine::CheckCurrent(const v1::RankId& id) const {
  if (id.generation() != status().generation()) {
    return absl::AbortedError(absl::StrCat("generation ", id.generation(), " is stale: job ",
                                           job_.id(), " is in generation ", status().generation()));
  }
  if (id.rank() < 0 || id.rank() >= status().members_size()) {
    return absl::InvalidArgumentError(absl::StrCat("job ", job_.id(), " has no rank ", id.rank(),
                                                   ": it has ", status().members_size()));
  }
  return absl::OkStatus();
}

absl::Status JobMachine::CheckRunning(const v1::RankId& id) const {
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (running()) return absl::OkStatus();
  return absl::AbortedError(status().state() == v1::JOB_STATE_FAILED
                                ? absl::StrCat("the job has failed: ", status().reason())
                                : "the job has ended");
}

JobChange JobMachine::Start(std::span<const v1::WorkerId> workers) const {
  JobChange change{.status = status()};
  change.status.set_state(v1::JOB_STATE_RUNNING);
  // Otherwise going back has raised it.
  if (queued()) change.status.set_generation(status().generation() + 1);
  change.status.set_start_step(step());
  change.status.set_settled_step(step());
  change.status.clear_awaited_workers();
  change.status.mutable_members()->Assign(workers.begin(), workers.end());
  AddEvent(change, v1::JOB_EVENT_KIND_STARTED, step(),
           absl::StrCat(workers.size(), workers.size() == 1 ? " worker" : " workers"));
  return change;
}

absl::StatusOr<v1::JoinGenerationResponse> JobMachine::Join(const v1::RankId& id, Instant now) {
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  if (ranks_[id.rank()].phase == Rank::Phase::kStarting) step_began_ = now;
  ZEROD_RETURN_IF_ERROR(Heartbeat(id));
  v1::JoinGenerationResponse response;
  *response.mutable_spec() = job_.spec();
  // No step is decided, and so no checkpoint committed, before every rank has this answer.
  *response.mutable_step_state() = status().step_state();
  if (const auto& kept = job_.checkpoints().kept(); !kept.empty()) {
    response.set_resume_from(kept.rbegin()->path());
  }
  response.set_checkpoint_root(CheckpointRoot());
  response.set_world_size(status().members_size());
  response.set_local_rank(id.rank());  // On loopback, all share a host.
  response.set_heartbeat_seconds(absl::ToDoubleSeconds(lease_.interval()));
  return response;
}

absl::Status JobMachine::Heartbeat(const v1::RankId& id) {
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  Rank& rank = ranks_[id.rank()];
  if (rank.phase == Rank::Phase::kStarting) rank.phase = Rank::Phase::kTraining;
  rank.silence = absl::ZeroDuration();
  return absl::OkStatus();
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Report(const v1::RankId& id, StepReport report,
                                                       Instant now) {
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (report.step >= 1 && report.step <= step()) return Outcome();
  ZEROD_RETURN_IF_ERROR(Heartbeat(id));
  if (report.step != step() + 1 || report.step > job_.spec().steps()) {
    return absl::FailedPreconditionError(absl::StrCat("a report of step ", report.step, ", but ",
                                                      step(), " of the job's ", job_.spec().steps(),
                                                      " steps are decided"));
  }
  if (status().stop_step() > 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        "a report of step ", report.step, ", but the generation is to stop after step ", step()));
  }
  if (Rank& rank = ranks_[id.rank()]; !rank.report) {
    rank.report = std::move(report);
    ++reports_;
  }
  return reports_ == ranks_.size() ? Decide(now) : Outcome();
}

JobChange JobMachine::Decide(Instant now) const {
  std::vector<StepReport> reports;
  reports.reserve(ranks_.size());
  for (const Rank& rank : ranks_) reports.push_back(*rank.report);
  const absl::StatusOr<StepDecision> decision =
      DecideStep(config_, FromProto(status().step_state()), reports);
  if (!decision.ok()) {
    return Failure(absl::StatusCode::kInternal, absl::StrCat("cannot decide step ", step() + 1,
                                                             ": ", decision.status().message()));
  }
  JobChange change = decision->action == StepDecision::Action::kFail
                         ? Failure(absl::StatusCode::kAborted, decision->reason)
                         : JobChange{.status = status()};
  *change.status.mutable_step_state() = ToProto(decision->next);
  v1::StepRecord& record = change.step.emplace();
  record.set_generation(status().generation());
  *record.mutable_decision() = ToProto(*decision);
  record.set_seconds(absl::ToDoubleSeconds(now - step_began_));
  record.set_workers(status().members_size());
  if (decision->action != StepDecision::Action::kFail) GiveOrders(change, now);
  return change;
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Finish(const v1::FinishRankRequest& request) {
  const v1::RankId& id = request.rank();
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (status().state() == v1::JOB_STATE_SUCCEEDED) return Outcome();
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  if (step() < job_.spec().steps()) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot finish after ", step(), " of ", job_.spec().steps(), " steps"));
  }
  if (Rank& rank = ranks_[id.rank()]; !rank.done()) {
    rank.phase = Rank::Phase::kFinished;
    rank.peak_rss_bytes = request.peak_rss_bytes();
    if (id.rank() == 0) weights_hash_ = request.weights_hash();
  }
  if (!AllRanks(Rank::Phase::kFinished)) return Outcome();
  JobChange change{.status = status(), .ends_generation = true};
  change.status.set_state(v1::JOB_STATE_SUCCEEDED);
  v1::JobResult& result = *change.status.mutable_result();
  result.set_weights_hash(weights_hash_);
  for (const Rank& rank : ranks_) result.add_peak_rss_bytes(rank.peak_rss_bytes);
  return Outcome(std::move(change));
}

void JobMachine::Commit(const JobChange& change, Instant now) {
  const bool other_ranks = change.status.state() != status().state();
  const bool stop_withdrawn = change.status.stop_step() < status().stop_step();
  *job_.mutable_status() = change.status;
  if (change.checkpoints) *job_.mutable_checkpoints() = *change.checkpoints;
  if (other_ranks) {
    ranks_.assign(running() ? status().members_size() : 0, Rank());
    echo_.reset();
    last_save_ = now;
    pool_steady_ = stop_pause_ = absl::ZeroDuration();
  } else if (stop_withdrawn) {
    stop_pause_ = lease_.stop_retry();
  }
  if (other_ranks || change.step) {
    for (Rank& rank : ranks_) rank.report.reset();
    reports_ = 0;
    step_began_ = now;
  }
  if (change.step && change.step->orders().save()) last_save_ = now;
}

void JobMachine::AddEvent(JobChange& change, v1::JobEventKind kind, int64_t step,
                          std::string_view message) {
  change.status.set_events(change.status.events() + 1);
  v1::JobEvent& event = change.events.emplace_back();
  event.set_number(change.status.events());
  event.set_kind(kind);
  event.set_step(step);
  event.set_message(message);
}

void JobMachine::StandAtNewest(const v1::Checkpoints& checkpoints, v1::JobStatus& status) const {
  *status.mutable_step_state() = checkpoints.kept().empty()
                                     ? ToProto(InitialStepState(config_))
                                     : checkpoints.kept().rbegin()->step_state();
  status.set_checkpoint_step(status.step_state().step());
}

std::string JobMachine::LogPath(int rank) const {
  return absl::StrCat(job_.spec().out_dir(), "/logs/rank-", rank, ".log");
}

bool JobMachine::AllRanks(Rank::Phase phase) const {
  return std::ranges::all_of(ranks_, [phase](const Rank& rank) { return rank.phase == phase; });
}

}  // namespace zerod
