#include "core/step_rule.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "tests/core/support.h"

namespace zerod {
namespace {

using Action = StepDecision::Action;
using Scales = std::vector<double>;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Two workers, each with one micro-batch.
class Job {
 public:
  explicit Job(std::string_view json)
      : config(Must(ParseConfig(json, 2))), state(InitialStepState(config)) {}

  std::vector<StepReport> Reports(double first_square = 0, double second_square = 0) const {
    std::vector<StepReport> reports = {
        {.step = state.step + 1, .losses = {{0, 1.5}}, .tokens = 10},
        {.step = state.step + 1, .losses = {{1, 0.25}}, .tokens = 7}};
    reports[0].squared_norm.Add(first_square);
    reports[1].squared_norm.Add(second_square);
    if (!std::isfinite(second_square)) reports[1].fault = {.worker = 1, .tensor = "fc.weight"};
    return reports;
  }

  StepDecision Decide(const std::vector<StepReport>& reports) {
    last = Must(DecideStep(config, state, reports));
    state = last.next;
    return last;
  }

  // '.' is a clean step and 'x' an overflow. Gives the scale that each leaves.
  Scales Run(std::string_view steps) {
    Scales scales;
    for (const char step : steps) {
      const double bad = std::array{kInf, -kInf, kNan}[state.step % 3];
      scales.push_back(Decide(Reports(1, step == 'x' ? bad : 1)).next.loss_scale.scale);
    }
    return scales;
  }

  TrainConfig config;
  StepState state;
  StepDecision last;
};

Job Fp16Job(const std::string& keys) { return Job(R"({"fp16": {"enabled": true, )" + keys + "}}"); }

TEST(Schedule, EachStepHasDeepSpeedsLearningRate) {
  for (const FlatJson& reference : ReadReferences("schedules")) {
    SCOPED_TRACE(reference.at("config").string);
    Job job(reference.at("config").string);
    for (const JsonLeaf& rate : reference.at("rates").items) {
      EXPECT_NEAR(job.Decide(job.Reports()).lr, rate.number, 1e-15) << job.state.step;
    }
  }
}

TEST(Schedule, OneCycleHasDeepSpeedsLearningRatesAndBetas) {
  for (const FlatJson& reference : ReadReferences("cycles")) {
    SCOPED_TRACE(reference.at("config").string);
    const TrainConfig config = Must(ParseConfig(reference.at("config").string, 1));
    const Betas own{config.optimizer->beta1, config.optimizer->beta2};
    for (int64_t applied = 0; const JsonLeaf& update : reference.at("updates").items) {
      const Betas betas = ScheduledBetas(config.schedule, applied).value_or(own);
      EXPECT_NEAR(LearningRate(config.schedule, applied), update.items[0].number, 1e-15) << applied;
      EXPECT_NEAR(betas.beta1, update.items[1].number, 1e-15) << applied;
      EXPECT_EQ(betas.beta2, update.items[2].number) << applied;
      ++applied;
    }
  }
}

TEST(Schedule, StandsStillOnSkippedSteps) {
  Job job(R"({"scheduler": {"type": "WarmupLR", "params":
      {"warmup_max_lr": 8, "warmup_num_steps": 8, "warmup_type": "linear"}}})");
  job.Run("...xxx.");
  EXPECT_EQ(job.last.lr, 2);
  EXPECT_EQ(job.state.step, 7);
  EXPECT_EQ(job.state.skipped(), 3);
}

TEST(LossScale, FollowsDeepSpeedOnRandomOverflows) {
  for (const FlatJson& reference : ReadReferences("loss_scales")) {
    SCOPED_TRACE(reference.at("config").string);
    Job job(reference.at("config").string);
    const std::string& steps = reference.at("steps").string;
    for (size_t i = 0; i < steps.size(); ++i) {
      ASSERT_NE(job.last.action, Action::kFail);
      job.Run(steps.substr(i, 1));
      EXPECT_EQ(job.last.loss_scale, reference.at("scales").items.at(i).number) << i;
    }
    EXPECT_EQ(job.last.action == Action::kFail, reference.at("failed").is_true());
  }
}

TEST(LossScale, GrowsAfterEachWindowOfCleanSteps) {
  EXPECT_EQ(Fp16Job(R"("initial_scale_power": 8, "loss_scale_window": 2)").Run("......."),
            (Scales{256, 256, 512, 512, 1024, 1024, 2048}));
}

TEST(LossScale, HalvesOnEachOverflowWithoutHysteresis) {
  const std::string keys = R"("initial_scale_power": 8, "loss_scale_window": 2, "hysteresis": 1)";
  Job job = Fp16Job(keys);
  EXPECT_EQ(job.Run("xxxxxxxx"), (Scales{128, 64, 32, 16, 8, 4, 2, 1}));
  EXPECT_EQ(job.last.action, Action::kSkipOverflow);
  EXPECT_EQ(Fp16Job(keys).Run("xx...x"), (Scales{128, 64, 64, 64, 128, 64}));
}

TEST(LossScale, ConsecutiveHysteresisForgivesLoneOverflows) {
  EXPECT_EQ(Fp16Job(R"("initial_scale_power": 3, "consecutive_hysteresis": true)").Run("x.x.xx"),
            (Scales{8, 8, 8, 8, 8, 4}));
  EXPECT_EQ(Fp16Job(R"("initial_scale_power": 3)").Run("x.x.xx"), (Scales{8, 8, 4, 4, 2, 1}));
}

TEST(LossScale, AnOverflowAtTheMinimumFailsAndNamesItsSource) {
  Job job = Fp16Job(R"("initial_scale_power": 4, "hysteresis": 2, "min_loss_scale": 1)");
  for (const double scale : {16, 16, 8, 4, 2}) {
    EXPECT_EQ(job.Decide(job.Reports(1, kInf)).action, Action::kSkipOverflow);
    EXPECT_EQ(job.last.loss_scale, scale);
  }
  Job with_bad_loss = job;
  std::vector<StepReport> reports = job.Reports(1, kInf);
  EXPECT_EQ(job.Decide(reports).action, Action::kFail);
  EXPECT_EQ(job.last.loss_scale, 1);
  EXPECT_EQ(job.state.applied, 0);
  EXPECT_TRUE(Says(job.last.reason, {"step 6", "minimum", "rank 1", "fc.weight", "was finite"}));
  reports[0].losses[0].loss = kNan;
  EXPECT_TRUE(Says(with_bad_loss.Decide(reports).reason, {"the loss was not finite"}));
}

TEST(DecideStep, ALimitOnSkipsInARowFailsAJobWithAStaticScale) {
  for (const std::string precision :
       {"", R"("bf16": {"enabled": true},)", R"("fp16": {"enabled": true, "loss_scale": 0.1},)"}) {
    Job job("{" + precision + R"("zerod": {"max_consecutive_skips": 3}})");
    EXPECT_EQ(job.Run("xx.xx"), Scales(5, job.config.loss_scale.initial));
    EXPECT_EQ(job.last.action, Action::kSkipOverflow);
    EXPECT_TRUE(Says(job.last.reason, {"rank 1", "fc.weight"}));
    job.Run("x");
    EXPECT_EQ(job.last.action, Action::kFail);
    EXPECT_TRUE(Says(job.last.reason, {"3 steps in a row", "max_consecutive_skips", "fc.weight"}));
    EXPECT_EQ(job.state.skipped(), 5);
  }
}

TEST(DecideStep, AnOverflowWithNoKnownSourceNamesTheWorkerThatFoundIt) {
  Job job("{}");
  EXPECT_TRUE(Says(job.Decide(job.Reports(kNan, 1)).reason, {"rank 0 found"}));
}

TEST(DecideStep, Bf16WithoutTheCheckSkipsNothing) {
  Job job(R"({"bf16": {"enabled": true, "check_grad_overflow": false}})");
  EXPECT_EQ(job.Decide(job.Reports(1, kInf)).action, Action::kApply);
  EXPECT_EQ(job.last.gradient_factor, 1);
  EXPECT_FALSE(std::isfinite(job.last.grad_norm));
  EXPECT_EQ(job.state.skipped(), 0);
}

TEST(DecideStep, UnscalesAndClipsByTheGlobalNorm) {
  Job job(R"({"fp16": {"enabled": true, "loss_scale": 4}, "gradient_clipping": 2})");
  job.Decide(job.Reports(12 * 12, 16 * 16));
  EXPECT_EQ(job.last.grad_norm, 5);
  EXPECT_DOUBLE_EQ(job.last.gradient_factor, 2 / 5.000001 / 4);
  EXPECT_EQ(job.last.loss, 1.75);
  EXPECT_EQ(job.last.tokens, 17);
  EXPECT_EQ(job.Decide(job.Reports(9, 16)).gradient_factor, 0.25);
  job.config.gradient_clipping = 0;
  EXPECT_EQ(job.Decide(job.Reports(1e6, 1e6)).gradient_factor, 0.25);
}

TEST(DecideStep, AStepThatGrowsTheScaleUnscalesByTheOldOne) {
  Job job = Fp16Job(R"("initial_scale_power": 8, "loss_scale_window": 1)");
  EXPECT_EQ(job.Run(".."), (Scales{256, 512}));
  EXPECT_EQ(job.last.gradient_factor, 1.0 / 256);
}

TEST(DecideStep, LossesAreAddedInMicroBatchOrder) {
  Job job(R"({"gradient_accumulation_steps": 2})");
  std::vector<StepReport> reports = job.Reports();
  reports[0].losses = {{2, 0x1p53}, {0, 1}};
  reports[1].losses = {{3, 0}, {1, 1}};
  // By worker, each 1 would be rounded away.
  EXPECT_EQ(job.Decide(reports).loss, 0x1p53 + 2);
}

TEST(DecideStep, AStepWithNoTargetsMovesOnlyTheCount) {
  Job job = Fp16Job(R"("loss_scale_window": 1)");
  for (const std::string_view before : {"..", "x"}) {
    job.Run(before);
    StepState expected = job.state;
    ++expected.step;
    std::vector<StepReport> reports = job.Reports();
    reports[0].has_targets = reports[1].has_targets = false;
    EXPECT_EQ(job.Decide(reports).action, Action::kSkipNoTargets);
    EXPECT_EQ(job.state, expected);
  }
}

TEST(DecideStep, RefusesReportsThatAreNotExactlyTheStep) {
  const Job job("{}");
  const auto with_second = [&](const StepReport& report) {
    return DecideStep(job.config, job.state, std::vector{job.Reports()[0], report});
  };
  EXPECT_TRUE(IsRefused(DecideStep(job.config, job.state, {}), {"no reports"}));
  EXPECT_TRUE(IsRefused(with_second({.step = 2}), {"rank 1", "step 2"}));
  EXPECT_TRUE(IsRefused(with_second({.step = 1}), {"no rank reported micro-batch 1"}));
  EXPECT_TRUE(IsRefused(with_second({.step = 1, .losses = {{0, 1}}}), {"already"}));
  EXPECT_TRUE(IsRefused(with_second({.step = 1, .losses = {{2, 1}}}), {"a step has 2"}));
  EXPECT_TRUE(IsRefused(with_second({.step = 1, .losses = {{-1, 1}}}), {"micro-batch -1"}));
  EXPECT_TRUE(IsRefused(with_second({.step = 1, .has_targets = false}), {"disagree"}));
}

TEST(StepReport, KeepsEveryBitThroughBytes) {
  constexpr uint64_t kNanWithPayload = 0xfff8000000000123;
  StepReport report{.step = 1LL << 40,
                    .fault = GradientFault{3, "h.0.weight"},
                    .losses = {{4, std::bit_cast<double>(kNanWithPayload)}, {9, 0.1}},
                    .has_targets = false,
                    .tokens = 77};
  report.squared_norm.Add(1e-300);
  report.squared_norm.Add(1e300);
  const StepReport copy = Must(ParseReport(SerializeReport(report)));
  EXPECT_EQ(copy.step, report.step);
  EXPECT_EQ(copy.squared_norm, report.squared_norm);
  EXPECT_EQ(copy.fault.value().worker, 3);
  EXPECT_EQ(copy.fault.value().tensor, "h.0.weight");
  ASSERT_EQ(copy.losses.size(), 2);
  EXPECT_EQ(std::bit_cast<uint64_t>(copy.losses[0].loss), kNanWithPayload);
  EXPECT_EQ(copy.losses[1].micro_batch, 9);
  EXPECT_FALSE(copy.has_targets);
  EXPECT_EQ(copy.tokens, 77);

  const StepReport overflow = Must(ParseReport(SerializeReport(Job("{}").Reports(kInf)[0])));
  EXPECT_FALSE(overflow.squared_norm.finite());
  EXPECT_FALSE(overflow.fault);
}

TEST(StepReport, RefusesBytesThatAreCutExtendedOrNewer) {
  std::string bytes = SerializeReport(Job("{}").Reports(1, kInf)[1]);
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(ParseReport(bytes.substr(0, size)).ok()) << size;
  }
  EXPECT_TRUE(IsRefused(ParseReport(bytes + "x"), {"number of bytes"}));
  bytes[0] = 2;
  EXPECT_TRUE(IsRefused(ParseReport(bytes), {"version 2"}));
}

}  // namespace
}  // namespace zerod
