#include "server/job_machine.h"

#include <algorithm>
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
                                    {"threads", spec.threads}}) {
    if (count < 1) {
      return absl::InvalidArgumentError(absl::StrCat(name, " must be at least 1, not ", count));
    }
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

}  // namespace

absl::StatusOr<JobMachine> JobMachine::Create(v1::Job job, Lease lease, Instant now) {
  JobMachine machine;
  machine.job_ = std::move(job);
  machine.lease_ = lease;
  machine.step_began_ = now;
  const v1::JobSpec& spec = machine.job_.spec();
  const bool is_new = !machine.job_.has_status();
  if (is_new || machine.queued() || machine.running()) {
    ZEROD_RETURN_IF_ERROR(CheckSpec(spec));
    ZEROD_ASSIGN_OR_RETURN(machine.config_, ParseConfig(spec.config_json(), spec.workers()));
  }
  if (is_new) {
    v1::JobStatus& status = *machine.job_.mutable_status();
    status.set_state(v1::JOB_STATE_QUEUED);
    *status.mutable_step_state() = ToProto(InitialStepState(machine.config_));
  }
  if (machine.running()) {
    // Before the first step, a rank may still be starting.
    const Rank::Phase phase = machine.step() > 0 ? Rank::Phase::kTraining : Rank::Phase::kStarting;
    machine.ranks_.assign(machine.status().members_size(), Rank{.phase = phase});
  }
  return machine;
}

v1::Assignment JobMachine::AssignmentFor(int rank) const {
  v1::Assignment assignment;
  assignment.mutable_rank()->set_job_id(job_.id());
  assignment.mutable_rank()->set_generation(status().generation());
  assignment.mutable_rank()->set_rank(rank);
  assignment.set_threads(job_.spec().threads());
  assignment.set_log_path(LogPath(rank));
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
  change.status.set_generation(status().generation() + 1);
  change.status.mutable_members()->Assign(workers.begin(), workers.end());
  return change;
}

absl::Status JobMachine::Join(const v1::RankId& id, Instant now) {
  ZEROD_RETURN_IF_ERROR(CheckRunning(id));
  if (ranks_[id.rank()].phase == Rank::Phase::kStarting) step_began_ = now;
  return Heartbeat(id);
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
  JobChange change{.status = status()};
  change.status.set_state(v1::JOB_STATE_SUCCEEDED);
  v1::JobResult& result = *change.status.mutable_result();
  result.set_weights_hash(weights_hash_);
  for (const Rank& rank : ranks_) result.add_peak_rss_bytes(rank.peak_rss_bytes);
  return Outcome(std::move(change));
}

absl::StatusOr<JobMachine::Outcome> JobMachine::Fail(const v1::RankId& id,
                                                     const absl::Status& cause) {
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (!running()) return Outcome();
  if (!absl::IsUnavailable(cause)) {
    return Outcome(RankFailure(id.rank(), cause.code(), absl::StrCat("failed: ", cause.message())));
  }
  ranks_[id.rank()].phase = Rank::Phase::kEchoed;
  if (!echo_) echo_ = Echo{.rank = id.rank(), .message = std::string(cause.message())};
  // The last to lose a peer has nobody left to wait for.
  return AllRanks(Rank::Phase::kEchoed) ? EchoFailure() : Outcome();
}

absl::StatusOr<JobMachine::Outcome> JobMachine::RankExited(const v1::RankId& id,
                                                           std::string_view how) {
  ZEROD_RETURN_IF_ERROR(CheckCurrent(id));
  if (!running() || ranks_[id.rank()].done()) return Outcome();
  return Outcome(RankFailure(id.rank(), absl::StatusCode::kAborted, how));
}

JobMachine::Outcome JobMachine::WorkerLost(int rank, std::string_view how) const {
  if (!running() || ranks_[rank].phase == Rank::Phase::kFinished) return std::nullopt;
  return Failure(absl::StatusCode::kAborted, absl::StrCat(status().members(rank).name(), " ", how));
}

JobMachine::Outcome JobMachine::Tick(absl::Duration listened) {
  if (!running()) return std::nullopt;
  for (int r = 0; r < std::ssize(ranks_); ++r) {
    Rank& rank = ranks_[r];
    if (rank.done()) continue;
    rank.silence += listened;
    const bool starting = rank.phase == Rank::Phase::kStarting;
    const absl::Duration limit = starting ? lease_.start_up() : lease_.length;
    if (rank.silence <= limit) continue;
    return RankFailure(r, absl::StatusCode::kDeadlineExceeded,
                       absl::StrCat(starting ? "did not call the coordinator within "
                                             : "is frozen: it sent no heartbeat for ",
                                    absl::FormatDuration(limit)));
  }
  if (!echo_) return std::nullopt;
  echo_->waited += listened;
  return echo_->waited > lease_.echo_wait() ? EchoFailure() : Outcome();
}

void JobMachine::Commit(const JobChange& change, Instant now) {
  if (change.status.generation() != status().generation()) {
    ranks_.assign(change.status.members_size(), Rank());
    echo_.reset();
  }
  *job_.mutable_status() = change.status;
  if (!running()) ranks_.clear();
  for (Rank& rank : ranks_) rank.report.reset();
  reports_ = 0;
  step_began_ = now;
}

JobChange JobMachine::Failure(absl::StatusCode code, std::string_view reason) const {
  JobChange change{.status = status()};
  change.status.set_state(v1::JOB_STATE_FAILED);
  change.status.set_reason(reason);
  change.status.set_error_code(static_cast<int>(code));
  return change;
}

JobChange JobMachine::RankFailure(int rank, absl::StatusCode code, std::string_view what) const {
  return Failure(code, absl::StrCat("rank ", rank, " on ", status().members(rank).name(), " ", what,
                                    " (log: ", LogPath(rank), ")"));
}

JobChange JobMachine::EchoFailure() const {
  return RankFailure(echo_->rank, absl::StatusCode::kUnavailable,
                     absl::StrCat("lost a peer: ", echo_->message));
}

std::string JobMachine::LogPath(int rank) const {
  return absl::StrCat(job_.spec().out_dir(), "/logs/rank-", rank, ".log");
}

bool JobMachine::AllRanks(Rank::Phase phase) const {
  return std::ranges::all_of(ranks_, [phase](const Rank& rank) { return rank.phase == phase; });
}

}  // namespace zerod
