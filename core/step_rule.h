// The one rule that ends a step. The coordinator runs it; with no coordinator, every rank does.

#ifndef ZEROD_CORE_STEP_RULE_H_
#define ZEROD_CORE_STEP_RULE_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "core/exact_sum.h"

namespace zerod {

struct LossScaleState {
  double scale = 1;
  int hysteresis = 0;       // Overflows that are left before the scale halves.
  int64_t clean_steps = 0;  // Since the last overflow.

  bool operator==(const LossScaleState&) const = default;
};

// All that the rule remembers between steps.
struct StepState {
  int64_t step = 0;     // Steps decided, skipped ones too.
  int64_t applied = 0;  // Steps that changed the weights: the schedule's position.
  int64_t consecutive_skips = 0;
  LossScaleState loss_scale;

  int64_t skipped() const { return step - applied; }
  bool operator==(const StepState&) const = default;
};

// One micro-batch's share of the step's loss: the shares add up to the loss.
struct LossPart {
  int64_t micro_batch = 0;
  double loss = 0;
};

// Where a non-finite gradient came from.
struct GradientFault {
  int worker = 0;  // The rank that computed it, which need not be the one that found it.
  std::string tensor;
};

// What one rank knows at the end of a step.
struct StepReport {
  int64_t step = 0;  // From 1.
  // Of this rank's gradient shard, still multiplied by the loss scale. Not finite: an overflow.
  ExactSum squared_norm;
  std::optional<GradientFault> fault;
  std::vector<LossPart> losses;
  bool has_targets = true;  // Of the whole step, so the same in every report.
  int64_t tokens = 0;       // This rank's.
  // For a coordinator's record: the learning rate of a script, which sets its own.
  std::optional<double> lr;
};

struct StepDecision {
  enum class Action { kApply, kSkipOverflow, kSkipNoTargets, kFail };

  Action action = Action::kApply;
  std::string reason;  // For a person; empty for kApply.
  double loss = 0;
  double grad_norm = 0;   // Unscaled, before clipping.
  double loss_scale = 1;  // The one that this step used.
  double lr = 0;
  double gradient_factor = 1;  // Unscales and clips in one multiplication.
  int64_t tokens = 0;
  StepState next;  // kFail is a skipped step that also ends the job.
};

// The learning rate of the update that follows `applied` earlier ones.
double LearningRate(const ScheduleConfig& schedule, int64_t applied);

struct Betas {
  double beta1 = 0;
  double beta2 = 0;
};

// The betas of that update, if the schedule replaces the optimizer's.
std::optional<Betas> ScheduledBetas(const ScheduleConfig& schedule, int64_t applied);

StepState InitialStepState(const TrainConfig& config);

// Decides step `state.step + 1` from every rank's report, in rank order. It is an error if the
// reports are of another step, or do not hold each of the step's micro-batches exactly once.
absl::StatusOr<StepDecision> DecideStep(const TrainConfig& config, const StepState& state,
                                        std::span<const StepReport> reports);

// For ranks that exchange reports among themselves. Every bit survives, a NaN's too.
std::string SerializeReport(const StepReport& report);
absl::StatusOr<StepReport> ParseReport(std::string_view bytes);

}  // namespace zerod

#endif  // ZEROD_CORE_STEP_RULE_H_
