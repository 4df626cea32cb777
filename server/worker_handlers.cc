// The calls of workers, and of the ranks that they start.

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "host/clock.h"
#include "rpc/conventions.h"
#include "rpc/convert.h"
#include "server/handlers.h"
#include "server/jobs/limits.h"
#include "server/pool/placement.h"

namespace zerod::handlers {
namespace {

absl::StatusOr<v1::ReportStepResponse> DecisionOf(const absl::StatusOr<v1::StepRecord>& record) {
  if (!record.ok()) return record.status();
  v1::ReportStepResponse response;
  *response.mutable_decision() = record->decision();
  *response.mutable_orders() = record->orders();
  response.set_seconds(record->seconds());
  return response;
}

absl::Status TakeReport(Cluster& cluster, JobEntry& entry, const v1::ReportStepRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(StepReport report, FromProto(request.report()));
  const Instant now = SteadyNow();
  ZEROD_ASSIGN_OR_RETURN(
      JobMachine::Outcome outcome,
      entry.machine.Report(request.rank(), std::move(report), now, request.usage(),
                           request.has_offer() ? std::optional(request.offer()) : std::nullopt));
  cluster.Apply(entry, std::move(outcome), now);
  return absl::OkStatus();
}

void AwaitDecision(Cluster& cluster, JobEntry& entry, const v1::ReportStepRequest& request,
                   Reply<v1::ReportStepResponse> reply) {
  entry.ranks.Add([&cluster, &entry, step = request.report().step(), id = request.rank(),
                   reply = std::move(reply)] {
    const JobMachine& machine = entry.machine;
    if (machine.CheckCurrent(id).ok() && step <= machine.step()) {
      reply(DecisionOf(cluster.jobs().DecidedStep(entry, id, step)));
    } else if (absl::Status status = machine.CheckRunning(id); !status.ok()) {
      reply(std::move(status));
    } else {
      return false;
    }
    return true;
  });
}

// A worker's or a rank's error, within bounds.
absl::Status ReportedError(int code, std::string_view message) {
  const bool known = code > 0 && code <= static_cast<int>(absl::StatusCode::kUnauthenticated);
  return {known ? absl::StatusCode{code} : absl::StatusCode::kUnknown,
          message.substr(0, kMaxMessageBytes)};
}

absl::Status CheckRunning(Cluster& cluster, const v1::RankId& id) {
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* const entry, cluster.jobs().Find(id.job_id()));
  return entry->machine.CheckRunning(id);
}

// Those that exports and other jobs have yet to read.
std::vector<std::string> NeededCheckpoints(Cluster& cluster) {
  std::vector<std::string> paths = cluster.tasks().CheckpointsBeingExported();
  for (const JobEntry* entry : cluster.jobs().active()) {
    const std::string& path = entry->machine.job().request().from_checkpoint();
    if (!entry->machine.prepared() && !path.empty()) paths.push_back(path);
  }
  return paths;
}

}  // namespace

absl::StatusOr<Stream<v1::RegisterWorkerResponse>> RegisterWorker(
    Cluster& cluster, const v1::RegisterWorkerRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(const std::shared_ptr<WorkerSession> session, cluster.AddWorker(request));
  const auto next = [&cluster, session](Reply<v1::RegisterWorkerResponse> reply) {
    cluster.pool().Next(*session, std::move(reply));
  };
  const auto close = [&cluster, session] {
    if (!session->connected()) return;
    cluster.LoseWorker(*session, absl::StatusCode::kCancelled, "is gone: its connection closed");
    cluster.ScheduleSoon();
  };
  return Stream<v1::RegisterWorkerResponse>{next, close};
}

absl::StatusOr<v1::RetireWorkerResponse> RetireWorker(Cluster& cluster,
                                                      const v1::RetireWorkerRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(WorkerSession* const session, cluster.pool().Find(request.worker()));
  cluster.RetireWorker(*session);
  return v1::RetireWorkerResponse();
}

absl::StatusOr<v1::HeartbeatResponse> Heartbeat(Cluster& cluster,
                                                const v1::HeartbeatRequest& request) {
  if (request.has_rank()) {
    ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
    ZEROD_RETURN_IF_ERROR(entry->machine.Heartbeat(request.rank(), request));
    return v1::HeartbeatResponse();
  }
  if (!request.has_worker()) return absl::InvalidArgumentError("the heartbeat has no sender");
  ZEROD_ASSIGN_OR_RETURN(WorkerSession* const session, cluster.pool().Find(request.worker()));
  cluster.pool().Heartbeat(*session);
  return v1::HeartbeatResponse();
}

absl::StatusOr<v1::BatchHeartbeatsResponse> BatchHeartbeats(
    Cluster& cluster, const v1::BatchHeartbeatsRequest& request) {
  v1::BatchHeartbeatsResponse response;
  for (int i = 0; i < request.beats_size(); ++i) {
    if (!Heartbeat(cluster, request.beats(i)).ok()) response.add_refused(i);
  }
  return response;
}

absl::Status RelayChunk(Cluster& cluster, const v1::RelayChunkRequest& request,
                        Reply<v1::RelayChunkResponse> reply) {
  return cluster.tasks().PutChunk(request, std::move(reply));
}

absl::StatusOr<v1::FinishTaskResponse> FinishTask(Cluster& cluster,
                                                  const v1::FinishTaskRequest& request) {
  const absl::Status status =
      request.code() == 0 ? absl::OkStatus() : ReportedError(request.code(), request.message());
  cluster.tasks().End(request.task_id(), status, &request);
  cluster.Schedule();
  return v1::FinishTaskResponse();
}

absl::StatusOr<v1::JoinGenerationResponse> JoinGeneration(
    Cluster& cluster, const v1::JoinGenerationRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  return entry->machine.Join(request.rank(), SteadyNow());
}

absl::StatusOr<v1::StoreSetResponse> StoreSet(Cluster& cluster,
                                              const v1::StoreSetRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckRunning(cluster, request.rank()));
  cluster.rendezvous().Set(request);
  return v1::StoreSetResponse();
}

absl::Status StoreGet(Cluster& cluster, const v1::StoreGetRequest& request,
                      Reply<v1::StoreGetResponse> reply) {
  ZEROD_RETURN_IF_ERROR(CheckRunning(cluster, request.rank()));
  // Compatibility: a rank program of release 0.1 asks by this key in place of
  // ListNeededCheckpoints, and expects a NUL after each path.
  if (request.key() == "coordinator/needed-checkpoints") {
    v1::StoreGetResponse response;
    for (const std::string& path : NeededCheckpoints(cluster)) {
      response.mutable_value()->append(path).push_back('\0');
    }
    reply(std::move(response));
    return absl::OkStatus();
  }
  cluster.rendezvous().Get(request, std::move(reply));
  return absl::OkStatus();
}

absl::StatusOr<v1::BeginTrainingResponse> BeginTraining(Cluster& cluster,
                                                        const v1::BeginTrainingRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome, entry->machine.BeginTraining(request));
  cluster.Apply(*entry, std::move(outcome));
  return v1::BeginTrainingResponse();
}

absl::Status ReportStep(Cluster& cluster, const v1::ReportStepRequest& request,
                        Reply<v1::ReportStepResponse> reply) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_RETURN_IF_ERROR(TakeReport(cluster, *entry, request));
  AwaitDecision(cluster, *entry, request, std::move(reply));
  return absl::OkStatus();
}

absl::Status BatchReports(Cluster& cluster, const v1::BatchReportsRequest& request,
                          Reply<v1::BatchReportsResponse> reply) {
  const auto occasion = [](const v1::ReportStepRequest& one) {
    return std::tuple(std::string_view(one.rank().job_id()), one.rank().generation(),
                      one.report().step());
  };
  const auto& reports = request.reports();
  if (reports.empty() ||
      std::ranges::count(reports, occasion(reports[0]), occasion) != reports.size())
    return absl::InvalidArgumentError("the reports must be of one job, generation and step");
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(reports[0].rank().job_id()));
  for (const v1::ReportStepRequest& report : reports)
    ZEROD_RETURN_IF_ERROR(TakeReport(cluster, *entry, report));
  AwaitDecision(cluster, *entry, reports[0],
                [reply = std::move(reply)](absl::StatusOr<v1::ReportStepResponse> answer) {
                  if (!answer.ok()) return reply(answer.status());
                  v1::BatchReportsResponse response;
                  *response.mutable_answer() = *std::move(answer);
                  reply(std::move(response));
                });
  return absl::OkStatus();
}

absl::StatusOr<v1::ReportEvaluationResponse> ReportEvaluation(
    Cluster& cluster, const v1::ReportEvaluationRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome,
                         entry->machine.Evaluated(request.rank(), request.evaluation()));
  cluster.Apply(*entry, std::move(outcome));
  return v1::ReportEvaluationResponse();
}

absl::StatusOr<v1::CommitCheckpointResponse> CommitCheckpoint(
    Cluster& cluster, const v1::CommitCheckpointRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(const v1::StepRecord record,
                         cluster.jobs().DecidedStep(*entry, request.rank(), request.step()));
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome,
                         entry->machine.Saved(request.rank(), record, request.path()));
  cluster.Apply(*entry, std::move(outcome));
  return v1::CommitCheckpointResponse();
}

absl::StatusOr<v1::ReportSaveFailureResponse> ReportSaveFailure(
    Cluster& cluster, const v1::ReportSaveFailureRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(const v1::StepRecord record,
                         cluster.jobs().DecidedStep(*entry, request.rank(), request.step()));
  const std::string message(request.message().substr(0, kMaxMessageBytes));
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome,
                         request.of_result()
                             ? entry->machine.ResultFailed(request.rank(), message)
                             : entry->machine.SaveFailed(request.rank(), record, message));
  cluster.Apply(*entry, std::move(outcome));
  return v1::ReportSaveFailureResponse();
}

absl::Status ReportReplica(Cluster& cluster, const v1::ReportReplicaRequest& request,
                           Reply<v1::ReportReplicaResponse> reply) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(const v1::StepRecord record,
                         cluster.jobs().DecidedStep(*entry, request.rank(), request.step()));
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome, entry->machine.Replicated(request, record));
  cluster.Apply(*entry, std::move(outcome));
  entry->ranks.Add([entry, id = request.rank(), step = request.step(), reply = std::move(reply)] {
    const v1::JobStatus& job = entry->machine.status();
    if (absl::Status status = entry->machine.CheckRunning(id); !status.ok()) {
      reply(std::move(status));
    } else if (job.replicated_step() >= step) {
      v1::ReportReplicaResponse response;
      response.set_whole(job.replica_trouble().empty());
      reply(std::move(response));
    } else {
      return false;
    }
    return true;
  });
  return absl::OkStatus();
}

absl::StatusOr<v1::ListNeededCheckpointsResponse> ListNeededCheckpoints(
    Cluster& cluster, const v1::ListNeededCheckpointsRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckRunning(cluster, request.rank()));
  v1::ListNeededCheckpointsResponse response;
  for (const std::string& path : NeededCheckpoints(cluster)) response.add_paths(path);
  return response;
}

absl::StatusOr<v1::ReadStepsResponse> ReadSteps(Cluster& cluster,
                                                const v1::ReadStepsRequest& request) {
  constexpr size_t kMostSteps = 1000;
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_RETURN_IF_ERROR(entry->machine.CheckRunning(request.rank()));
  const int64_t after = std::clamp<int64_t>(request.after_step(), 0, entry->machine.step());
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::StepRecord> steps,
                         cluster.history().ReadSteps(entry->id(), after, kMostSteps));
  v1::ReadStepsResponse response;
  response.mutable_steps()->Assign(steps.begin(), steps.end());
  return response;
}

absl::Status LeaveGeneration(Cluster& cluster, const v1::LeaveGenerationRequest& request,
                             Reply<v1::LeaveGenerationResponse> reply) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome,
                         entry->machine.Leave(request.rank(), request.step()));
  cluster.Apply(*entry, std::move(outcome));
  entry->ranks.Add([entry, request, reply = std::move(reply)] {
    if (absl::Status status = entry->machine.CheckRunning(request.rank()); !status.ok()) {
      reply(std::move(status));
    } else if (entry->machine.status().stop_step() != request.step()) {
      reply(v1::LeaveGenerationResponse());
    } else {
      return false;
    }
    return true;
  });
  return absl::OkStatus();
}

absl::Status FinishRank(Cluster& cluster, const v1::FinishRankRequest& request,
                        Reply<v1::FinishRankResponse> reply) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome, entry->machine.Finish(request));
  cluster.Apply(*entry, std::move(outcome));
  entry->ranks.Add([entry, id = request.rank(), reply = std::move(reply)] {
    if (entry->machine.status().state() == v1::JOB_STATE_SUCCEEDED) {
      reply(v1::FinishRankResponse());
    } else if (absl::Status status = entry->machine.CheckRunning(id); !status.ok()) {
      reply(std::move(status));
    } else {
      return false;
    }
    return true;
  });
  return absl::OkStatus();
}

absl::StatusOr<v1::FailRankResponse> FailRank(Cluster& cluster,
                                              const v1::FailRankRequest& request) {
  const absl::Status cause = ReportedError(request.code(), request.message());
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome, entry->machine.Fail(request.rank(), cause));
  cluster.Apply(*entry, std::move(outcome));
  return v1::FailRankResponse();
}

absl::StatusOr<v1::ReportRankExitResponse> ReportRankExit(
    Cluster& cluster, const v1::ReportRankExitRequest& request) {
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.jobs().Find(request.rank().job_id()));
  JobMachine& machine = entry->machine;
  const std::string how = request.how().substr(0, kMaxMessageBytes);
  ZEROD_ASSIGN_OR_RETURN(JobMachine::Outcome outcome,
                         request.declined() ? machine.Declined(request.rank(), how)
                                            : machine.RankExited(request.rank(), how));
  if (outcome && request.declined()) {
    const v1::WorkerId& worker = machine.status().members(request.rank().rank());
    entry->refusals.Add(worker, "had a rank that " + how, cluster.lease());
    // Other causes may pass, but nobody brings back a job's own files.
    if (const auto session = cluster.pool().Find(worker);
        session.ok() && how.ends_with(kNotOnHost)) {
      entry->hosts_without_files.insert((*session)->info().host());
      if (!CanRunElsewhere(*entry, cluster.pool())) {
        outcome = machine.Failure(
            absl::StatusCode::kInvalidArgument,
            absl::StrCat(worker.name(), ": ", absl::StripPrefix(how, "did not start: "),
                         ", and too few workers are on other hosts. Was it deleted or moved?"));
      }
    }
  }
  cluster.Apply(*entry, std::move(outcome));
  return v1::ReportRankExitResponse();
}

}  // namespace zerod::handlers
