#ifndef ZEROD_WORKER_RANK_JOB_SCRIPT_AUTHORITY_H_
#define ZEROD_WORKER_RANK_JOB_SCRIPT_AUTHORITY_H_

#include <optional>

#include "engine/check.h"
#include "engine/zero/engine_state.h"
#include "worker/rank/job/reporting_authority.h"

namespace zerod {

// For a script, which makes its engines and loads their checkpoints when it likes. Whenever the
// engine is not where the coordinator's last decision left it, the coordinator is told.
class ScriptAuthority : public ReportingAuthority {
 public:
  using ReportingAuthority::ReportingAuthority;

  Resumes Enlist(std::string_view /*config*/) override { return Resumes::kNothing; }

  // It takes the place of any earlier engine.
  void OnCreated(EngineState& state) override {
    state_ = &state;
    decided_.reset();
  }

  StepDecision Decide(const StepReport& report) override {
    if (decided_ != state_->step_state()) {
      if (leads()) ThrowIfError(link_.BeginTraining(state_->config_json(), state_->step_state()));
      state_->world().Barrier();
      BeginReporting(*state_);
    }
    StepDecision decision = ReportingAuthority::Decide(report);
    decided_ = decision.next;
    return decision;
  }

 private:
  EngineState* state_ = nullptr;
  std::optional<StepState> decided_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_SCRIPT_AUTHORITY_H_
