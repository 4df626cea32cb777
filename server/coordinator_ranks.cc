// The coordinator's calls from and about ranks.

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "proto/convert.h"
#include "server/coordinator.h"

namespace zerod {

absl::StatusOr<v1::JoinGenerationResponse> Coordinator::JoinGeneration(
    const v1::JoinGenerationRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(Entry* const entry, Find(request.rank().job_id()));
  JobMachine& machine = entry->machine;
  ZEROD_RETURN_IF_ERROR(machine.Join(request.rank(), Now()));
  v1::JoinGenerationResponse response;
  *response.mutable_spec() = machine.job().spec();
  *response.mutable_step_state() = machine.status().step_state();
  response.set_world_size(machine.status().members_size());
  response.set_local_rank(request.rank().rank());  // On loopback, all share a host.
  response.set_checkpoint_root(machine.job().spec().out_dir() + "/checkpoints");
  response.set_heartbeat_seconds(absl::ToDoubleSeconds(lease_.interval()));
  return response;
}

absl::StatusOr<v1::StoreSetResponse> Coordinator::StoreSet(const v1::StoreSetRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(Entry* const entry, Find(request.rank().job_id()));
  ZEROD_RETURN_IF_ERROR(entry->machine.CheckRunning(request.rank()));
  entry->rendezvous[request.key()] = request.value();
  Wake(*entry);
  return v1::StoreSetResponse();
}

absl::Status Coordinator::StoreGet(const v1::StoreGetRequest& request,
                                   Reply<v1::StoreGetResponse> reply) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(Entry* const entry, Find(request.rank().job_id()));
  Wait(*entry, [entry, request, reply = std::move(reply)] {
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
  ZEROD_ASSIGN_OR_RETURN(Entry* const entry, Find(request.rank().job_id()));
  const Instant now = Now();
  ZEROD_ASSIGN_OR_RETURN(const JobMachine::Outcome outcome,
                         entry->machine.Report(request.rank(), std::move(report), now));
  Apply(*entry, outcome, now);
  Wait(*entry, [this, entry, step, id = request.rank(), reply = std::move(reply)] {
    mutex_.AssertHeld();
    const JobMachine& machine = entry->machine;
    if (machine.CheckCurrent(id).ok() && step <= machine.step()) {
      reply(StoredDecision(*entry, step));
    } else if (absl::Status status = machine.CheckRunning(id); !status.ok()) {
      reply(std::move(status));
    } else {
      return false;
    }
    return true;
  });
  return absl::OkStatus();
}

absl::StatusOr<v1::ReportStepResponse> Coordinator::StoredDecision(const Entry& entry,
                                                                   int64_t step) const {
  v1::ReportStepResponse response;
  if (entry.last_decision.next().step() == step) {
    *response.mutable_decision() = entry.last_decision;
    return response;
  }
  ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::StepRecord> steps,
                         store_->ReadSteps(entry.machine.job().id(), step - 1, 1));
  if (steps.empty() || steps[0].decision().next().step() != step) {
    return absl::DataLossError(absl::StrCat("step ", step, " is missing from the job store"));
  }
  *response.mutable_decision() = steps[0].decision();
  return response;
}

absl::Status Coordinator::FinishRank(const v1::FinishRankRequest& request,
                                     Reply<v1::FinishRankResponse> reply) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(Entry* const entry, Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(const JobMachine::Outcome outcome, entry->machine.Finish(request));
  Apply(*entry, outcome);
  Wait(*entry, [entry, id = request.rank(), reply = std::move(reply)] {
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
  const absl::Status cause(
      request.code() == 0 ? absl::StatusCode::kUnknown : absl::StatusCode{request.code()},
      request.message());
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(Entry* const entry, Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(const JobMachine::Outcome outcome,
                         entry->machine.Fail(request.rank(), cause));
  Apply(*entry, outcome);
  return v1::FailRankResponse();
}

absl::StatusOr<v1::ReportRankExitResponse> Coordinator::ReportRankExit(
    const v1::ReportRankExitRequest& request) {
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(Entry* const entry, Find(request.rank().job_id()));
  ZEROD_ASSIGN_OR_RETURN(const JobMachine::Outcome outcome,
                         entry->machine.RankExited(request.rank(), request.how()));
  Apply(*entry, outcome);
  return v1::ReportRankExitResponse();
}

}  // namespace zerod
