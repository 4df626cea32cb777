#include "worker/rank/job/reporting_authority.h"

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <utility>

#include "absl/time/clock.h"
#include "engine/check.h"
#include "engine/zero/engine_state.h"
#include "host/clock.h"
#include "host/log_line.h"
#include "worker/rank/job/parameter_copy.h"

namespace zerod {

void ReportingAuthority::Log(const std::string& line) { std::cerr << LogTime() + line + "\n"; }

void ReportingAuthority::BeginReporting(const EngineState& state) {
  communicator_ = &state.world().communicator();
  reported_ = SteadyNow();
  waited_ = communicator_->progress().waited;
  if (!leads() || !state.config().tensorboard.enabled) return;
  event_log_.emplace(state.config(), assignment_.job.out_dir, state.step_state().step, absl::Now());
  const absl::Status status = event_log_->Open(absl::Now());
  ZEROD_REQUIRE(status.ok() || absl::IsResourceExhausted(status),
                "tensorboard.output_path: ", status.message());
  Log("TensorBoard's events go to " + event_log_->dir().native());
}

// A full disk may have room again, and the curves are not worth the job.
void ReportingAuthority::CheckEventLog(const absl::Status& status) {
  if (std::exchange(event_log_fails_, !status.ok()) || status.ok()) return;
  Log(c10::str("warning: TensorBoard's events are behind: ", status.message()));
}

StepDecision ReportingAuthority::Decide(const StepReport& report) {
  const absl::Duration now = SteadyNow();
  const absl::Duration elapsed = now - std::exchange(reported_, now);
  const absl::Duration waited = communicator_->progress().waited;
  const absl::Duration wait =
      std::min(elapsed, waited - std::exchange(waited_, waited) + decision_wait_);
  StepDecision decision = ValueOrThrow(link_.ReportStep(
      report, {.compute = elapsed - wait, .wait = wait}, OfferReplica(report.step)));
  decision_wait_ = SteadyNow() - now;
  if (event_log_) CheckEventLog(event_log_->AddStep(decision, absl::Now()));
  return decision;
}

void ReportingAuthority::ReportEvaluation(int64_t step, double loss, int64_t targets) {
  if (!leads()) return;
  ThrowIfError(link_.ReportEvaluation(step, loss, targets));
  if (event_log_) CheckEventLog(event_log_->AddEvaluation(step, loss, absl::Now()));
}

void ReportingAuthority::OnStepEnded(EngineState& state) {
  const StepInstructions instructions = link_.instructions();
  for (const ParameterRequest& wanted : instructions.parameters) {
    absl::StatusOr<TensorCopy> copy =
        CopyParameter(state, wanted.name, std::filesystem::path(assignment_.job.out_dir) / "state");
    if (leads()) link_.SendTensor(wanted.task_id, std::move(copy));
  }
}

}  // namespace zerod
