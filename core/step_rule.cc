#include "core/step_rule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

using Action = StepDecision::Action;

// Keeps the clip factor finite at a norm of 0, as in torch.nn.utils.clip_grad_norm_.
constexpr double kClipEpsilon = 1e-6;

double Ratio(int64_t a, int64_t b) {
  return static_cast<double>(a) / static_cast<double>(std::max<int64_t>(b, 1));
}

// How far OneCycle has risen, from 0 to 1. It is 0 once the cycle is over.
double CycleHeight(const ScheduleConfig& schedule, int64_t applied) {
  if (applied >= schedule.total_steps) return 0;
  const bool rising = applied <= schedule.warmup_steps;
  const int64_t length =
      rising ? schedule.warmup_steps : schedule.total_steps - schedule.warmup_steps;
  const int64_t above_foot = rising ? applied : schedule.total_steps - applied;
  const auto stairs =
      static_cast<double>(rising ? schedule.cycle.stairs_up : schedule.cycle.stairs_down);
  if (stairs == 0) return Ratio(above_foot, length);
  return std::floor(static_cast<double>(above_foot) * stairs / static_cast<double>(length)) /
         stairs;
}

// What OneCycle's decay at `rate` has grown to, from 1 at the cycle's end.
double CycleDecay(const ScheduleConfig& schedule, double rate, int64_t applied) {
  if (schedule.cycle.decay_steps == 0 || applied <= schedule.total_steps) return 1;
  return 1 + rate * Ratio(applied - schedule.total_steps, schedule.cycle.decay_steps);
}

double PlainHeight(const ScheduleConfig& schedule, int64_t applied) {
  if (applied < schedule.warmup_steps) return Ratio(applied + 1, schedule.warmup_steps);
  if (schedule.decay_steps == 0) return 1;
  const double left =
      std::clamp(Ratio(schedule.total_steps - applied, schedule.decay_steps), 0.0, 1.0);
  if (schedule.kind == ScheduleConfig::Kind::kLinear) return left;
  return std::pow(std::sin(std::numbers::pi / 2 * left), 2);
}

// The scale grows at the clean step that follows a full window of them.
void CountCleanStep(const LossScaleConfig& config, LossScaleState& state) {
  const bool grow = state.clean_steps > 0 && state.clean_steps % config.window == 0;
  if (grow) state.scale *= 2;
  if (grow || config.consecutive_hysteresis) state.hysteresis = config.hysteresis;
  ++state.clean_steps;
}

// False if the scale is due to fall, and cannot.
bool CountOverflow(const LossScaleConfig& config, LossScaleState& state) {
  state.clean_steps = 0;
  if (state.hysteresis > 1) {
    --state.hysteresis;
    return true;
  }
  if (state.scale <= config.minimum) return false;
  state.scale = std::max(state.scale / 2, config.minimum);
  return true;
}

absl::Status CheckReports(int64_t step, std::span<const StepReport> reports) {
  if (reports.empty()) return absl::InvalidArgumentError("there are no reports of the step");
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    if (reports[rank].step != step) {
      return absl::InvalidArgumentError(
          absl::StrCat("rank ", rank, " reported step ", reports[rank].step, ", not step ", step));
    }
    if (reports[rank].has_targets != reports[0].has_targets) {
      return absl::InvalidArgumentError(
          absl::StrCat("ranks 0 and ", rank, " disagree on whether step ", step, " has targets"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<double> AddLosses(int64_t micro_batches, std::span<const StepReport> reports) {
  std::vector<std::optional<double>> parts(micro_batches);
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    for (const auto& [number, loss] : reports[rank].losses) {
      const bool known = number >= 0 && number < micro_batches;
      if (!known || parts[number]) {
        return absl::InvalidArgumentError(
            absl::StrCat("rank ", rank, " reported micro-batch ", number,
                         known ? ", which was reported already"
                               : absl::StrCat(", but a step has ", micro_batches)));
      }
      parts[number] = loss;
    }
  }
  double sum = 0;
  for (size_t number = 0; number < parts.size(); ++number) {
    if (!parts[number]) {
      return absl::InvalidArgumentError(absl::StrCat("no rank reported micro-batch ", number));
    }
    sum += *parts[number];
  }
  return sum;
}

std::string DescribeFault(std::span<const StepReport> reports) {
  for (const StepReport& report : reports) {
    if (!report.fault) continue;
    return absl::StrCat("rank ", report.fault->worker, " had a non-finite gradient in ",
                        report.fault->tensor);
  }
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    if (reports[rank].squared_norm.finite()) continue;
    return absl::StrCat("rank ", rank, " found a non-finite gradient in its shard");
  }
  return "the gradient's norm overflowed";
}

void SkipOverflow(const TrainConfig& config, std::span<const StepReport> reports,
                  StepDecision& decision) {
  const bool finite_loss = std::isfinite(decision.loss);
  decision.action = Action::kSkipOverflow;
  decision.reason = absl::StrCat(DescribeFault(reports), "; the loss was ",
                                 finite_loss ? "finite" : "not finite", " (", decision.loss, ")");
  StepState& next = decision.next;
  ++next.consecutive_skips;
  std::string limit;
  if (config.loss_scale.dynamic) {
    if (CountOverflow(config.loss_scale, next.loss_scale)) return;
    limit = absl::StrCat("the loss scale is at its minimum, ", config.loss_scale.minimum,
                         " (fp16.min_loss_scale)");
  } else {
    if (next.consecutive_skips < config.max_consecutive_skips) return;
    limit = absl::StrCat(next.consecutive_skips,
                         " steps in a row were skipped (zerod.max_consecutive_skips)");
  }
  std::string_view advice = "Check the data, or lower the learning rate";
  if (config.precision == Precision::kFp16) {
    advice = finite_loss && !config.loss_scale.dynamic
                 ? "Lower fp16.loss_scale, or set it to 0 for a dynamic scale"
                 : "Try bf16, which has fp32's range, or lower the learning rate";
  }
  decision.action = Action::kFail;
  decision.reason =
      absl::StrCat("at step ", next.step, ", ", limit, ": ", decision.reason, ". ", advice);
}

}  // namespace

double LearningRate(const ScheduleConfig& schedule, int64_t applied) {
  using Kind = ScheduleConfig::Kind;
  if (schedule.kind == Kind::kConstant) return schedule.max_lr;
  if (schedule.kind == Kind::kLinear || schedule.kind == Kind::kCosine) {
    return schedule.max_lr * PlainHeight(schedule, applied);
  }
  if (schedule.kind == Kind::kOneCycle) {
    return std::lerp(schedule.min_lr, schedule.max_lr, CycleHeight(schedule, applied)) /
           CycleDecay(schedule, schedule.cycle.lr_decay, applied);
  }
  if (schedule.kind == Kind::kRangeTest) {
    const RangeTestConfig& test = schedule.range_test;
    const double intervals = Ratio(applied, test.interval);
    return schedule.min_lr *
           (1 + test.growth * (test.staircase ? std::floor(intervals) : intervals));
  }
  // DeepSpeed's warm-ups count from -1 and move after an update, so the first two updates are
  // both at the foot of the warm-up, and the cosine's first is at 0.
  const int64_t position = applied - 1;
  if (position < 0) return schedule.kind == Kind::kWarmupCosine ? 0 : schedule.min_lr;

  const int64_t warmup = schedule.warmup_steps;
  const int64_t decay = schedule.total_steps - warmup;
  double height = 1;
  if (position < warmup) {
    height =
        schedule.log_warmup ? std::log(position + 1) / std::log(warmup) : Ratio(position, warmup);
  } else if (schedule.kind == Kind::kWarmupDecay) {
    height = std::max(0.0, Ratio(schedule.total_steps - position, decay));
  } else if (schedule.kind == Kind::kWarmupCosine) {
    const double progress = std::min(1.0, Ratio(position - warmup + 1, decay));
    return std::lerp(schedule.final_lr, schedule.max_lr,
                     (1 + std::cos(std::numbers::pi * progress)) / 2);
  }
  return std::lerp(schedule.min_lr, schedule.max_lr, height);
}

std::optional<Betas> ScheduledBetas(const ScheduleConfig& schedule, int64_t applied) {
  const CycleConfig& cycle = schedule.cycle;
  if (!cycle.cycle_momentum) return std::nullopt;
  // As in DeepSpeed: beta2 is fixed, and the first update has the low end of beta1.
  constexpr double kBeta2 = 0.99;
  if (applied == 0) return Betas{cycle.min_momentum, kBeta2};
  return Betas{std::lerp(cycle.max_momentum, cycle.min_momentum, CycleHeight(schedule, applied)) *
                   CycleDecay(schedule, cycle.momentum_decay, applied),
               kBeta2};
}

StepState InitialStepState(const TrainConfig& config) {
  return {.loss_scale = {.scale = config.loss_scale.initial,
                         .hysteresis = config.loss_scale.hysteresis}};
}

absl::StatusOr<StepDecision> DecideStep(const TrainConfig& config, const StepState& state,
                                        std::span<const StepReport> reports) {
  StepDecision decision{.loss_scale = state.loss_scale.scale,
                        .lr = LearningRate(config.schedule, state.applied),
                        .next = state};
  ZEROD_RETURN_IF_ERROR(CheckReports(++decision.next.step, reports));
  ZEROD_ASSIGN_OR_RETURN(decision.loss, AddLosses(config.batch.micro_batches, reports));
  decision.lr = reports[0].lr.value_or(decision.lr);
  ExactSum squared_norm;
  for (const StepReport& report : reports) {
    squared_norm.Add(report.squared_norm);
    decision.tokens += report.tokens;
  }
  if (!reports[0].has_targets) {
    decision.action = Action::kSkipNoTargets;
    decision.reason = "no row of the step has a target";
    return decision;
  }

  decision.grad_norm = std::sqrt(squared_norm.Value()) / decision.loss_scale;
  const bool finite = std::isfinite(decision.grad_norm);
  if (!finite && config.check_overflow) {
    SkipOverflow(config, reports, decision);
    return decision;
  }
  // To clip by a non-finite norm would spread the fault to every weight.
  const double clip =
      finite && config.gradient_clipping > 0
          ? std::min(1.0, config.gradient_clipping / (decision.grad_norm + kClipEpsilon))
          : 1;
  decision.gradient_factor = clip / decision.loss_scale;
  ++decision.next.applied;
  decision.next.consecutive_skips = 0;
  if (config.loss_scale.dynamic) CountCleanStep(config.loss_scale, decision.next.loss_scale);
  return decision;
}

}  // namespace zerod
