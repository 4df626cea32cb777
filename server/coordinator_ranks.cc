// The coordinator's calls from and about ranks.

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "host/clock.h"
#include "rpc/conventions.h"
#include "rpc/convert.h"
#include "server/coordinator.h"

namespace zerod {
namespace {

absl::StatusOr<v1::ReportStepResponse> DecisionOf(const absl::StatusOr<v1::StepRecord>& record) {
  if (!record.ok()) return record.status();
  v1::ReportStepResponse response;
  *response.mutable_decision() = record->decision();
  *response.mutable_orders() = record->orders();
  response.set_seconds(record->seconds());
  return response;
}

}  // namespace

absl::StatusOr<v1::JoinGenerationResponse> Coordinator::JoinGeneration(
    const v1::JoinGenerationRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  return entry->machine.Join(request.rank(), SteadyNow());
}

absl::StatusOr<v1::StoreSetResponse> Coordinator::StoreSet(const v1::StoreSetRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  ZEROD_RETURN_IF_ERROR(entry->machine.CheckRunning(request.rank()));
  DieUnlessStored(store_->SetRendezvous(request.rank().job_id(), request.key(), request.value()));
  entry->rendezvous[request.key()] = request.value();
  entry->ranks.Wake();
  return v1::StoreSetResponse();
}

absl::Status Coordinator::StoreGet(const v1::StoreGetRequest& request,
                                   Reply<v1::StoreGetResponse> reply) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  if (request.key() == kNeededCheckpointsKey) {
    ZEROD_RETURN_IF_ERROR(entry->machine.CheckRunning(request.rank()));
    v1::StoreGetResponse response;
    const auto add = [&response](const std::string& path) {
      if (!path.empty()) response.mutable_value()->append(path).push_back('\0');
    };
    for (const JobEntry* other : active_) {
      if (!other->machine.prepared()) add(other->machine.job().request().from_checkpoint());
    }
    for (const auto& [id, task] : tasks_) add(task.order.export_checkpoint().checkpoint());
    reply(std::move(response));
    return absl::OkStatus();
  }
  entry->ranks.Add([entry, request, reply = std::move(reply)] {
    if (absl::Status status = entry->machine.CheckRunning(request.rank()); !status.ok()) {
      reply(std::move(status));
      return true;
    }
    const auto found = entry->rendezvous.find(request.key());
    if (found == entry->rendezvous.end()) return false;
    v1::StoreGetResponse response;
    response.set_value(found->second);
    reply(std::move(response));
    return true;
  });
  return absl::OkStatus();
}

absl::Status Coordinator::ReportStep(const v1::ReportStepRequest& request,
                                     Reply<v1::ReportStepResponse> reply) {
  ZEROD_ASSIGN_OR_RETURN(StepReport report, FromProto(request.report()));
  const int64_t step = report.step;
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  const Instant now = SteadyNow();
  ZEROD_ASSIGN_OR_RETURN(Outcome outcome, entry->machine.Report(request.rank(), std::move(report),
                                                                now, request.usage()));
  Apply(*entry, std::move(outcome), now);
  entry->ranks.Add([this, entry, step, id = request.rank(), reply = std::move(reply)] {
    mutex_.AssertHeld();
    const JobMachine& machine = entry->machine;
    if (machine.CheckCurrent(id).ok() && step <= machine.step()) {
      reply(DecisionOf(StoredStep(*entry, id, step)));
    } else if (absl::Status status = machine.CheckRunning(id); !status.ok()) {
      reply(std::move(status));
    } else {
      return false;
    }
    return true;
  });
  return absl::OkStatus();
}

absl::StatusOr<v1::StepRecord> Coordinator::StoredStep(const JobEntry& entry, const v1::RankId& id,
                                                       int64_t step) const {
  const JobMachine& machine = entry.machine;
  ZEROD_RETURN_IF_ERROR(machine.CheckCurrent(id));
  if (step <= machine.status().start_step() || step > machine.step()) {
    return absl::FailedPreconditionError(
        absl::StrCat("generation ", id.generation(), " has not decided step ", step));
  }
  if (entry.last_step.decision().next().step() == step) return entry.last_step;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::StepRecord> steps,
                         store_->ReadSteps(machine.job().id(), step - 1, 1));
  if (!steps.empty() && steps[0].decision().next().step() == step) return steps[0];
  return absl::InternalError(absl::StrCat("step ", step, " is missing from the job store"));
}

absl::StatusOr<v1::ReportEvaluationResponse> Coordinator::ReportEvaluation(
    const v1::ReportEvaluationRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(Outcome outcome,
                         entry->machine.Evaluated(request.rank(), request.evaluation()));
  Apply(*entry, std::move(outcome));
  return v1::ReportEvaluationResponse();
}

absl::StatusOr<v1::CommitCheckpointResponse> Coordinator::CommitCheckpoint(
    const v1::CommitCheckpointRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(const v1::StepRecord record,
                         StoredStep(*entry, request.rank(), request.step()));
  ZEROD_ASSIGN_OR_RETURN(Outcome outcome,
                         entry->machine.Saved(request.rank(), record, request.path()));
  Apply(*entry, std::move(outcome));
  return v1::CommitCheckpointResponse();
}

absl::StatusOr<v1::ReportSaveFailureResponse> Coordinator::ReportSaveFailure(
    const v1::ReportSaveFailureRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(const v1::StepRecord record,
                         StoredStep(*entry, request.rank(), request.step()));
  ZEROD_ASSIGN_OR_RETURN(Outcome outcome,
                         entry->machine.SaveFailed(request.rank(), record,
                                                   request.message().substr(0, kMaxMessageBytes)));
  Apply(*entry, std::move(outcome));
  return v1::ReportSaveFailureResponse();
}

absl::Status Coordinator::LeaveGeneration(const v1::LeaveGenerationRequest& request,
                                          Reply<v1::LeaveGenerationResponse> reply) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(Outcome outcome, entry->machine.Leave(request.rank(), request.step()));
  Apply(*entry, std::move(outcome));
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

absl::Status Coordinator::FinishRank(const v1::FinishRankRequest& request,
                                     Reply<v1::FinishRankResponse> reply) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(Outcome outcome, entry->machine.Finish(request));
  Apply(*entry, std::move(outcome));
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

absl::StatusOr<v1::FailRankResponse> Coordinator::FailRank(const v1::FailRankRequest& request) {
  const absl::Status cause = ReportedError(request.code(), request.message());
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(Outcome outcome, entry->machine.Fail(request.rank(), cause));
  Apply(*entry, std::move(outcome));
  return v1::FailRankResponse();
}

absl::StatusOr<v1::ReportRankExitResponse> Coordinator::ReportRankExit(
    const v1::ReportRankExitRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.rank().job_id()));
  JobMachine& machine = entry->machine;
  const std::string how = request.how().substr(0, kMaxMessageBytes);
  ZEROD_ASSIGN_OR_RETURN(Outcome outcome, request.declined()
                                              ? machine.Declined(request.rank(), how)
                                              : machine.RankExited(request.rank(), how));
  if (outcome && request.declined()) {
    NoteRefusal(*entry, machine.status().members(request.rank().rank()), "had a rank that " + how);
  }
  Apply(*entry, std::move(outcome));
  return v1::ReportRankExitResponse();
}

}  // namespace zerod
