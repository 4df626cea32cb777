#include "server/jobs/job_machine.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "rpc/convert.h"
#include "server/jobs/input_check.h"

namespace zerod {

v1::Assignment JobMachine::AssignmentFor(int rank) const {
  v1::Assignment assignment;
  assignment.mutable_rank()->set_job_id(job_.id());
  assignment.mutable_rank()->set_generation(status().generation());
  assignment.mutable_rank()->set_rank(rank);
  assignment.set_threads(job_.spec().threads());
  assignment.set_log_path(LogPath(rank));
  const v1::JobSpec& spec = job_.spec();
  assignment.set_script(is_script());
  assignment.set_transformers(UsesTransformers(spec));
  for (const std::string* path :
       {&spec.model_dir(), &spec.token_cache(), &spec.out_dir(), &spec.eval_cache(),
        &spec.trace_file(), &spec.script().directory()}) {
    if (!path->empty()) assignment.add_paths(*path);
  }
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

JobChange JobMachine::Start(std::span<const v1::WorkerId> workers,
                            std::span<const std::string> hosts) const {
  JobChange change{.status = status()};
  change.status.set_state(v1::JOB_STATE_RUNNING);
  // Otherwise the rollback has raised it.
  if (queued()) change.status.set_generation(status().generation() + 1);
  change.status.set_start_step(step());
  change.status.set_settled_step(step());
  change.status.set_replicated_step(step());
  change.status.clear_replica_interval();
  change.status.clear_replica_trouble();
  change.status.clear_awaited_workers();
  change.status.mutable_members()->Assign(workers.begin(), workers.end());
  std::map<std::string_view, int> on_host;
  for (const std::string& host : hosts) change.status.add_local_ranks(on_host[host]++);
  AddEvent(change, v1::JOB_EVENT_KIND_STARTED, step(), Counted(std::ssize(workers), "worker"))
      .set_value(static_cast<double>(workers.size()));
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
  if (status().has_replica()) *response.mutable_replica() = status().replica();
  response.set_replica_key(job_.replica_key());
  response.set_repeated_steps(status().repeated_steps());
  response.set_checkpoint_root(CheckpointRoot());
  response.set_world_size(status().members_size());
  response.set_local_rank(status().local_ranks().empty() ? id.rank()
                                                         : status().local_ranks(id.rank()));
  response.set_writes_report(job_.has_request());
  response.set_recoveries(status().recoveries());
  if (status().has_evaluation()) *response.mutable_evaluation() = status().evaluation();
  response.set_heartbeat_seconds(absl::ToDoubleSeconds(lease_.interval()));
  return response;
}

absl::Status JobMachine::Heartbeat(const v1::RankId& id, const v1::HeartbeatRequest& beat) {
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  Rank& rank = ranks_[id.rank()];
  if (rank.phase == Rank::Phase::kStarting) rank.phase = Rank::Phase::kTraining;
  rank.silence = absl::ZeroDuration();
  if (beat.work() > 0) rank.replaceable = beat.replaceable();
  pace_.OnHeartbeat(id.rank(), beat.collective(), beat.collective_label(), beat.work());
  return absl::OkStatus();
}

absl::StatusOr<JobMachine::Outcome> JobMachine::BeginTraining(
    const v1::BeginTrainingRequest& request) const {
  ZEROD_RETURN_IF_ERROR(CheckRunning(request.rank()));
  if (!is_script()) return Refuse("is no script, so its config and its step are fixed");
  const int64_t step = request.step_state().step();
  if (step < 0) return absl::InvalidArgumentError("the step is negative");
  JobChange change{.status = status(), .spec = job_.spec(), .moves_step = true};
  change.spec->set_config_json(request.config_json());
  ZEROD_RETURN_IF_ERROR(CheckSpec(*change.spec, {}));
  ZEROD_RETURN_IF_ERROR(ParseConfig(request.config_json(), change.spec->workers()).status());
  *change.status.mutable_step_state() = request.step_state();
  change.status.set_start_step(step);
  change.status.set_repeated_steps(status().repeated_steps() +
                                   std::max<int64_t>(this->step() - step, 0));
  // It has found a later checkpoint of its own than the last time.
  if (step > status().checkpoint_step() && status().has_fault()) {
    change.status.mutable_fault()->clear_since_checkpoint();
  }
  change.status.set_checkpoint_step(step);
  AddEvent(change, v1::JOB_EVENT_KIND_WENT_BACK, step, "");
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Report(const v1::RankId& id, StepReport report,
                                                       Instant now, const v1::RankUsage& usage,
                                                       std::optional<v1::ReplicaOffer> offer) {
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (report.step >= 1 && report.step <= step()) return Outcome();
  ZEROD_RETURN_IF_ERROR(Heartbeat(id));
  if (report.step != step() + 1 || (!is_script() && report.step > job_.spec().steps())) {
    return absl::FailedPreconditionError(absl::StrCat("a report of step ", report.step, ", but ",
                                                      step(), " of the job's ", job_.spec().steps(),
                                                      " steps are decided"));
  }
  if (status().stop_step() > 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        "a report of step ", report.step, ", but the generation is to stop after step ", step()));
  }
  if (Rank& rank = ranks_[id.rank()]; !rank.report) {
    pace_.OnReport(id.rank(), usage, report.losses.size());
    rank.report = std::move(report);
    rank.offer = std::move(offer);
    ++reports_;
  }
  return reports_ == ranks_.size() ? Decide(now) : Outcome();
}

JobChange JobMachine::Decide(Instant now) const {
  std::vector<StepReport> reports;
  reports.reserve(ranks_.size());
  for (const Rank& rank : ranks_) reports.push_back(*rank.report);
  absl::StatusOr<StepDecision> decision =
      DecideStep(config_, FromProto(status().step_state()), reports);
  if (!decision.ok()) {
    return Failure(absl::StatusCode::kInternal, absl::StrCat("cannot decide step ", step() + 1,
                                                             ": ", decision.status().message()));
  }
  decision->lr = lr_journal_.At(step() + 1).value_or(decision->lr);
  JobChange change = decision->action == StepDecision::Action::kFail
                         ? Failure(absl::StatusCode::kAborted, decision->reason)
                         : JobChange{.status = status()};
  *change.status.mutable_step_state() = ToProto(decision->next);
  v1::StepRecord& record = change.step.emplace();
  record.set_generation(status().generation());
  *record.mutable_decision() = ToProto(*decision);
  record.set_seconds(absl::ToDoubleSeconds(now - step_began_));
  record.set_workers(status().members_size());
  if (decision->action != StepDecision::Action::kFail) AddInstructions(change, now);
  return change;
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Evaluated(const v1::RankId& id,
                                                          const v1::Evaluation& evaluation) const {
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  if (evaluation.step() < status().start_step() || evaluation.step() > step()) {
    return absl::FailedPreconditionError(
        absl::StrCat("generation ", id.generation(), " has not decided step ", evaluation.step()));
  }
  if (status().has_evaluation() && evaluation.step() <= status().evaluation().step()) {
    return Outcome();
  }
  JobChange change{.status = status()};
  *change.status.mutable_evaluation() = evaluation;
  AddEvent(change, v1::JOB_EVENT_KIND_EVALUATED, evaluation.step(),
           absl::StrFormat("loss %.4f over %d targets", evaluation.loss(), evaluation.targets()))
      .set_value(evaluation.loss());
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Finish(const v1::FinishRankRequest& request) {
  const v1::RankId& id = request.rank();
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (status().state() == v1::JOB_STATE_SUCCEEDED) return Outcome();
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  if (step() < job_.spec().steps() && FromProto(job_.spec()).value_or(JobSpec()).patience == 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot finish after ", step(), " of ", job_.spec().steps(), " steps"));
  }
  if (Rank& rank = ranks_[id.rank()]; !rank.done()) {
    rank.phase = Rank::Phase::kFinished;
    rank.peak_rss_bytes = request.peak_rss_bytes();
    if (id.rank() == 0) first_finish_ = request;
  }
  if (!AllRanks(Rank::Phase::kFinished)) return Outcome();
  JobChange change = End(v1::JOB_STATE_SUCCEEDED, v1::JOB_EVENT_KIND_SUCCEEDED, "");
  v1::JobResult& result = *change.status.mutable_result();
  result.set_weights_hash(first_finish_.weights_hash());
  if (first_finish_.has_best()) *result.mutable_best() = first_finish_.best();
  for (const Rank& rank : ranks_) result.add_peak_rss_bytes(rank.peak_rss_bytes);
  return Outcome(std::move(change));
}

void JobMachine::Commit(const JobChange& change, Instant now) {
  const bool other_ranks = change.status.state() != status().state();
  const bool stop_withdrawn = change.status.stop_step() < status().stop_step();
  if (other_ranks || change.status.replicated_step() != status().replicated_step()) copies_ = 0;
  // Both were checked when the change was made.
  if (change.status.lr_journal() != status().lr_journal()) {
    lr_journal_ = LrJournal::Parse(change.status.lr_journal()).value();
  }
  if (change.spec) {
    *job_.mutable_spec() = *change.spec;
    config_ = ParseConfig(change.spec->config_json(), change.spec->workers()).value();
    ReadDescription();
  }
  *job_.mutable_status() = change.status;
  if (change.step) pace_.OnStep(change.step->seconds(), change.step->decision().tokens());
  for (const v1::JobEvent& event : change.events) {
    if (event.kind() == v1::JOB_EVENT_KIND_STALLED) stall_reported_ = true;
  }
  if (change.checkpoints) *job_.mutable_checkpoints() = *change.checkpoints;
  if (other_ranks) {
    ranks_.assign(running() ? status().members_size() : 0, Rank());
    pace_ = Pace(static_cast<int>(ranks_.size()));
    peer_loss_.reset();
    // A job that lives on replicas must still get its checkpoints.
    if (!status().has_replica()) last_save_ = now;
    state_steady_ = pool_steady_ = stop_pause_ = absl::ZeroDuration();
  } else if (stop_withdrawn) {
    stop_pause_ = lease_.stop_retry();
  }
  if (other_ranks || change.step) {
    for (Rank& rank : ranks_) rank.report.reset();
    reports_ = 0;
    parameters_.clear();
    stall_reported_ = false;
    step_began_ = now;
  }
  if (change.step && change.step->orders().save()) last_save_ = now;
}

v1::JobEvent& JobMachine::AddEvent(JobChange& change, v1::JobEventKind kind, int64_t step,
                                   std::string_view message) {
  change.status.set_events(change.status.events() + 1);
  v1::JobEvent& event = change.events.emplace_back();
  event.set_number(change.status.events());
  event.set_kind(kind);
  event.set_step(step);
  event.set_message(message);
  return event;
}

JobChange JobMachine::End(v1::JobState state, v1::JobEventKind kind,
                          std::string_view message) const {
  JobChange change = StopPreparing();
  change.ends_generation = running();
  change.status.set_state(state);
  change.status.clear_replica();
  AddEvent(change, kind, step(), message);
  return change;
}

void JobMachine::ResetToNewest(const TrainConfig& config, const v1::Checkpoints& checkpoints,
                               v1::JobStatus& status) {
  *status.mutable_step_state() = checkpoints.kept().empty()
                                     ? ToProto(InitialStepState(config))
                                     : checkpoints.kept().rbegin()->step_state();
  status.set_checkpoint_step(status.step_state().step());
}

std::string JobMachine::LogFile(int rank) { return absl::StrCat("logs/rank-", rank, ".log"); }

std::string JobMachine::LogPath(int rank) const {
  return absl::StrCat(job_.spec().out_dir(), "/", LogFile(rank));
}

bool JobMachine::AllRanks(Rank::Phase phase) const {
  return std::ranges::all_of(ranks_, [phase](const Rank& rank) { return rank.phase == phase; });
}

}  // namespace zerod
