#ifndef ZEROD_WORKER_RANK_JOB_REPORTING_AUTHORITY_H_
#define ZEROD_WORKER_RANK_JOB_REPORTING_AUTHORITY_H_

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "engine/comm/communicator.h"
#include "engine/zero/step_authority.h"
#include "job/output/event_log.h"
#include "worker/rank/link/coordinator_link.h"

namespace zerod {

// What a rank of any job does for its coordinator: it reports steps and evaluations, and shows
// parameters.
class ReportingAuthority : public StepAuthority {
 public:
  explicit ReportingAuthority(CoordinatorLink& link)
      : link_(link), assignment_(link.assignment()) {}

  StepDecision Decide(const StepReport& report) override;
  void OnStepEnded(EngineState& state) override;
  void ReportEvaluation(int64_t step, double loss, int64_t targets);

 protected:
  // The steps after that of `state` will follow.
  void BeginReporting(const EngineState& state);
  // Just before `step` is reported.
  virtual std::optional<ReplicaOffer> OfferReplica(int64_t /*step*/) { return std::nullopt; }
  bool leads() const { return assignment_.rank == 0; }
  static void Log(const std::string& line);

  CoordinatorLink& link_;
  const RankAssignment& assignment_;

 private:
  void CheckEventLog(const absl::Status& status);

  // For a report's usage: when the one before was made, how long the collectives had waited by
  // then, and how long its decision took to come.
  const Communicator* communicator_ = nullptr;
  absl::Duration reported_;
  absl::Duration waited_;
  absl::Duration decision_wait_;
  std::optional<EventLog> event_log_;  // Rank 0's, if the config asks for it.
  bool event_log_fails_ = false;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_REPORTING_AUTHORITY_H_
