#include "job/plan/resolve_config.h"

#include <limits>

#include "absl/strings/str_join.h"
#include "core/step_rule.h"
#include "tests/core/support.h"

namespace zerod {
namespace {

using Shape = std::pair<int64_t, int64_t>;

constexpr std::string_view kAllAuto = R"({
    "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW",
        "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto",
        "warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"},
    "gradient_clipping": "auto", "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"})";

// Adds GPT-2 small, its data and a machine to what a person typed.
absl::StatusOr<ResolvedConfig> Resolve(ConfigRequest request) {
  if (request.model.layers == 0) request.model = Must(ParseModelSpec(R"({"model_type": "gpt2"})"));
  request.dataset_rows = 1001;
  request.longest_row = 256;
  request.fastest_precision = Precision::kBf16;
  return ResolveConfig(request);
}

TrainConfig ConfigOf(const ConfigRequest& request) { return Must(Resolve(request)).config; }

Shape ShapeOf(const ConfigRequest& request) {
  const BatchShape shape = ConfigOf(request).batch;
  return {shape.rows, shape.micro_batches};
}

std::string WarningsOf(const ConfigRequest& request) {
  return absl::StrJoin(Must(Resolve(request)).warnings, "\n");
}

TEST(ResolveConfig, WithNoConfigGivesOwnDefaults) {
  const ResolvedConfig resolved = Must(Resolve({.workers = 2}));
  const TrainConfig& config = resolved.config;
  EXPECT_EQ(config.zero.stage, 2);
  EXPECT_EQ(config.precision, Precision::kBf16);
  EXPECT_EQ(config.optimizer->kind, OptimizerConfig::Kind::kAdamW);
  EXPECT_EQ(config.schedule.max_lr, 5e-5);
  EXPECT_EQ(config.gradient_clipping, 1);
  EXPECT_EQ(config.seed, 42);
  EXPECT_EQ(ShapeOf({}), Shape(4, 2));
  EXPECT_TRUE(resolved.warnings.empty());
  EXPECT_EQ(ConfigOf({.from_scratch = true}).schedule.max_lr, 6e-4);
}

TEST(ResolveConfig, TheDefaultScheduleWarmsUpDecaysAndWastesNoStep) {
  for (const int64_t steps : {1, 2, 3, 4, 20, 1000}) {
    const ScheduleConfig schedule = ConfigOf({.steps = steps}).schedule;
    double peak = 0;
    for (int64_t applied = 0; applied < steps; ++applied) {
      ASSERT_GT(LearningRate(schedule, applied), 0) << applied << " of " << steps;
      peak = std::max(peak, LearningRate(schedule, applied));
    }
    if (steps < 20) continue;
    EXPECT_EQ(peak, schedule.max_lr);
    EXPECT_EQ(LearningRate(schedule, 0), peak / 10);
    // The last step is two short of the foot of the decay.
    EXPECT_DOUBLE_EQ(LearningRate(schedule, steps - 1),
                     peak * (0.1 + 0.9 * 2 / static_cast<double>(steps - schedule.warmup_steps)));
  }
}

TEST(ResolveConfig, TheRunIsStepsOrWholeEpochs) {
  const ResolvedConfig one_epoch = Must(Resolve({}));
  EXPECT_EQ(one_epoch.steps, 126);
  EXPECT_EQ(one_epoch.row_limit, 1001);
  EXPECT_EQ(one_epoch.config.schedule.total_steps, 126);
  EXPECT_EQ(Must(Resolve({.epochs = 8})).steps, 1001);
  EXPECT_FALSE(Must(Resolve({.steps = 5})).row_limit);
  EXPECT_TRUE(IsRefused(Resolve({.steps = 5, .epochs = 1}), {"not both"}));
  EXPECT_TRUE(IsRefused(Resolve({.steps = 0}), {"--steps"}));
  EXPECT_TRUE(IsRefused(Resolve({.epochs = int64_t{1} << 62}), {"--epochs"}));
  EXPECT_TRUE(IsRefused(ResolveConfig({}), {"no rows"}));
}

TEST(ResolveConfig, AReproducibleMicroBatchFollowsTheMemoryAndNothingElse) {
  for (const auto& [memory, shape] :
       {std::pair{kGiB / 2, Shape(1, 8)}, {kGiB, Shape(2, 4)}, {512 * kGiB, Shape(4, 2)}}) {
    for (int stage = 0; stage <= 3; ++stage) {
      for (int workers = 1; workers <= 3; ++workers) {
        EXPECT_EQ(
            ShapeOf({.flags = {.stage = stage, .reproducible = true, .recompute = workers == 2},
                     .workers = workers,
                     .device_memory_bytes = memory,
                     .workers_per_device = workers}),
            shape);
      }
    }
  }
}

TEST(ResolveConfig, TheDefaultMicroBatchLeavesNoWorkerIdle) {
  EXPECT_EQ(ShapeOf({.workers = 4}), Shape(2, 4));
  EXPECT_EQ(ShapeOf({.flags = {.batch_size = 32}, .workers = 8}), Shape(4, 8));
  EXPECT_EQ(ShapeOf({.workers = 4, .earlier_batch = BatchShape{4, 2}}), Shape(4, 2));
  EXPECT_EQ(ShapeOf({.overrides = {"gradient_accumulation_steps=1"}, .workers = 4}), Shape(4, 4));
}

TEST(ResolveConfig, NoWarmupAddsNoScheduler) {
  const ScheduleConfig schedule =
      ConfigOf({.config_text = "{}", .flags = {.warmup_steps = 0}}).schedule;
  EXPECT_EQ(schedule.kind, ScheduleConfig::Kind::kConstant);
  EXPECT_EQ(LearningRate(schedule, 0), 5e-5);
}

TEST(ResolveConfig, OneBatchFlagLeavesTheOtherToTheDefaults) {
  EXPECT_EQ(ShapeOf({.flags = {.batch_size = 9}, .workers = 2}), Shape(3, 3));
  EXPECT_EQ(ShapeOf({.flags = {.batch_size = 1}}), Shape(1, 1));
  EXPECT_EQ(ShapeOf({.flags = {.micro_batch_size = 3}, .workers = 2}), Shape(3, 3));
  EXPECT_EQ(ShapeOf({.overrides = {"gradient_accumulation_steps=3"}, .workers = 2}), Shape(4, 6));
}

TEST(ResolveConfig, AConfigKeepsDeepSpeedsDefaultsButGainsAnOptimizer) {
  const ConfigRequest request{.config_text = R"({"train_batch_size": 12})", .workers = 2};
  const TrainConfig config = ConfigOf(request);
  EXPECT_EQ(config.zero.stage, 0);
  EXPECT_EQ(config.precision, Precision::kFp32);
  EXPECT_EQ(config.schedule.kind, ScheduleConfig::Kind::kConstant);
  EXPECT_EQ(ShapeOf(request), Shape(6, 2));
  EXPECT_TRUE(Says(WarningsOf(request), {"no optimizer", "AdamW", "5e-05"}));
  EXPECT_EQ(ConfigOf({.config_text = R"({"optimizer": {"type": "Adam"}})"}).schedule.max_lr, 1e-3);
  EXPECT_EQ(ShapeOf({.config_text = "{}", .workers = 3}), Shape(2, 4));
}

TEST(ResolveConfig, TheResultMeansTheSameOnAnyNumberOfWorkers) {
  for (const std::string_view text : {kAllAuto, std::string_view(R"({"fp16": {"enabled": true},
          "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3})")}) {
    const ResolvedConfig first = Must(Resolve({.config_text = std::string(text), .workers = 2}));
    const TrainConfig parsed = Must(ParseConfig(first.config_json, 5));
    EXPECT_EQ(parsed.batch.rows, first.config.batch.rows);
    EXPECT_EQ(parsed.batch.micro_batches, first.config.batch.micro_batches);
    EXPECT_EQ(Must(Resolve({.config_text = first.config_json, .workers = 7})).config_json,
              first.config_json);
  }
}

TEST(ResolveConfig, AConfigThatTheFirstReleaseStoredStillMeansTheSame) {
  const TrainConfig config = Must(
      ParseConfig(absl::StrJoin(ReadSourceLines("tests/fixtures/core/config-0.1.json"), "\n"), 3));
  EXPECT_EQ(Shape(config.batch.rows, config.batch.micro_batches), Shape(1, 8));
  EXPECT_EQ(config.precision, Precision::kBf16);
  EXPECT_EQ(config.zero.stage, 2);
  EXPECT_EQ(config.seed, 42);
  EXPECT_EQ(LearningRate(config.schedule, 7), 5e-5);
  EXPECT_TRUE(config.warnings.empty());
}

TEST(ResolveConfig, AutoComesFromTheFlagsAndTheModel) {
  const FlatJson values = Must(FlattenJson(
      Must(Resolve({.config_text = std::string(kAllAuto),
                    .flags = {.lr = 3e-4, .precision = Precision::kFp16, .batch_size = 6},
                    .steps = 200,
                    .model = Must(ParseModelSpec(R"({"model_type": "llama"})"))}))
          .config_json));
  for (const auto& [path, text] : std::map<std::string, std::string>{
           {"zero_optimization.reduce_bucket_size", "16777216"},
           {"zero_optimization.stage3_prefetch_bucket_size", "15099494"},
           {"zero_optimization.stage3_param_persistence_threshold", "40960"},
           {"optimizer.params.lr", "0.0003"},
           {"optimizer.params.betas", "[0.9,0.999]"},
           {"optimizer.params.weight_decay", "0"},
           {"scheduler.params.warmup_min_lr", "0"},
           {"scheduler.params.warmup_max_lr", "0.0003"},
           {"scheduler.params.warmup_num_steps", "10"},
           {"scheduler.params.total_num_steps", "200"},
           {"fp16.enabled", "true"},
           {"bf16.enabled", "false"},
           {"gradient_clipping", "1"},
           {"train_batch_size", "6"},
           {"train_micro_batch_size_per_gpu", "3"}}) {
    EXPECT_EQ(values.at(path).text, text) << path;
  }
}

TEST(ResolveConfig, AnAutoBatchKeepsEveryWorkerBusyUnlessTheBitsMustStay) {
  ConfigRequest request{.config_text = std::string(kAllAuto)};
  for (const auto& [workers, shape] :
       {std::pair{1, Shape(4, 2)}, {2, Shape(4, 2)}, {7, Shape(4, 7)}}) {
    request.workers = workers;
    EXPECT_EQ(ShapeOf(request), shape);
  }
  request.flags.reproducible = true;
  EXPECT_EQ(ShapeOf(request), Shape(4, 2));
}

TEST(ResolveConfig, FlagsFillWhatAConfigLacks) {
  const TrainConfig config = ConfigOf(
      {.config_text = R"({"zero_optimization": {"stage": 2}})",
       .flags = {.weight_decay = 0.25, .warmup_steps = 7, .offload = true, .lora_rank = 4}});
  EXPECT_EQ(config.optimizer->weight_decay, 0.25);
  EXPECT_EQ(config.schedule.warmup_steps, 7);
  EXPECT_EQ(config.schedule.max_lr, 2e-4);
  EXPECT_TRUE(config.zero.offload_optimizer && config.warnings.empty());
  EXPECT_EQ(ConfigOf({.config_text = R"({"scheduler": {"type": "WarmupCosineLR"}})", .steps = 50})
                .schedule.total_steps,
            50);
  EXPECT_EQ(ConfigOf({.overrides = {"scheduler={type: OneCycle, params: {cycle_min_lr: 0}}"},
                      .flags = {.lr = 0.5}})
                .schedule.max_lr,
            0.5);
}

TEST(ResolveConfig, LeavesNoAutoAndNoUnknownKeyInTheResult) {
  const ResolvedConfig resolved = Must(Resolve({.config_text = R"({"steps_per_print": "auto",
      "amp": {"enabled": "auto", "opt_level": "auto"}, "autopilot": "auto"})"}));
  EXPECT_EQ(resolved.config_json.find("auto"), std::string::npos) << resolved.config_json;
  EXPECT_TRUE(Says(resolved.warnings.at(0), {"unknown config key autopilot"}));
  EXPECT_TRUE(Says(resolved.warnings.at(1), {"no effect", "amp, steps_per_print"}));
  EXPECT_EQ(resolved.warnings.size(), 3);  // And that it names no optimizer.
}

TEST(ResolveConfig, AnAutoPrecisionYieldsToOneThatIsEnabled) {
  EXPECT_EQ(ConfigOf({.config_text = std::string(kAllAuto)}).precision, Precision::kBf16);
  EXPECT_EQ(ConfigOf({.overrides = {"fp16.enabled=true"}}).precision, Precision::kFp16);
  EXPECT_EQ(ConfigOf({.overrides = {"bf16.enabled=false"}}).precision, Precision::kFp32);
}

TEST(ResolveConfig, NamesAnAutoThatItCannotResolve) {
  EXPECT_TRUE(
      IsRefused(Resolve({.overrides = {"zero_optimization.stage=auto", "fp16.hysteresis=auto"}}),
                {"zero_optimization.stage", "fp16.hysteresis"}));
}

TEST(ResolveConfig, SetTakesJsonOrABareStringAndTheLastOneWins) {
  const TrainConfig config = ConfigOf(
      {.config_text = R"({"bfloat16": {"enabled": true}, "zero_optimization": {"stage": 1},
                          "optimizer": {"type": "SGD", "params": {"momentum": 0.9}}})",
       .overrides = {"zero_optimization.stage=2", "zero_optimization.stage=3",
                     "zero_optimization.offload_param.device=cpu", "bf16.enabled=false",
                     R"(optimizer={"type": "Adam"})", "optimizer.params.betas=[0.5, 0.6]"}});
  EXPECT_EQ(config.zero.stage, 3);
  EXPECT_TRUE(config.zero.offload_param);
  EXPECT_EQ(config.precision, Precision::kFp32);
  EXPECT_EQ(config.optimizer->beta2, 0.6);
}

TEST(ResolveConfig, OwnDefaultsAdaptToWhatIsSet) {
  using Kind = ScheduleConfig::Kind;
  for (const auto& [assignment, kind] : {std::pair{"scheduler=null", Kind::kConstant},
                                         {"scheduler.type=WarmupLR", Kind::kWarmup},
                                         {"scheduler.type=WarmupCosineLR", Kind::kWarmupCosine},
                                         {"optimizer.type=SGD", Kind::kWarmupDecay}}) {
    const TrainConfig config = ConfigOf({.overrides = {assignment, "optimizer.params.lr=0.25"}});
    EXPECT_EQ(config.schedule.kind, kind);
    EXPECT_EQ(config.schedule.max_lr, 0.25);
    EXPECT_TRUE(config.warnings.empty());
  }
}

TEST(ResolveConfig, AWarmUpDoesNotBringBackASchedulerThatWasRemoved) {
  using Kind = ScheduleConfig::Kind;
  const std::string remove = "scheduler=null";
  for (ConfigRequest request :
       {ConfigRequest{.overrides = {remove}, .flags = {.warmup_steps = 7}},
        ConfigRequest{.overrides = {remove, "scheduler.params.warmup_num_steps=7"}},
        ConfigRequest{.config_text = std::string(kAllAuto),
                      .overrides = {remove},
                      .flags = {.warmup_steps = 7}}}) {
    request.flags.lr = 0.25;
    const ScheduleConfig schedule = ConfigOf(request).schedule;
    EXPECT_EQ(schedule.kind, Kind::kWarmup);
    EXPECT_EQ(schedule.warmup_steps, 7);
    EXPECT_EQ(schedule.max_lr, 0.25);
  }
  EXPECT_EQ(ConfigOf({.overrides = {remove}, .flags = {.warmup_steps = 0}}).schedule.kind,
            Kind::kConstant);
}

TEST(ResolveConfig, FlagsOverruleTheConfigAndItsSchedule) {
  const TrainConfig config =
      ConfigOf({.config_text = R"({"fp16": {"enabled": true}, "optimizer": {"type": "Adam"},
           "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1}}})",
                .flags = {.lr = 0.5,
                          .seed = (uint64_t{1} << 63) + 1,
                          .stage = 3,
                          .precision = Precision::kFp32,
                          .reproducible = true,
                          .recompute = true}});
  EXPECT_EQ(config.schedule.max_lr, 0.5);
  EXPECT_EQ(config.seed, (uint64_t{1} << 63) + 1);
  EXPECT_EQ(config.zero.stage, 3);
  EXPECT_EQ(config.precision, Precision::kFp32);
  EXPECT_TRUE(config.reproducible && config.recompute);
}

TEST(ResolveConfig, AFaultNamesTheFlagThatItCameFrom) {
  EXPECT_TRUE(IsRefused(Resolve({.flags = {.stage = 4}}), {"--stage", "0 to 3"}));
  EXPECT_TRUE(IsRefused(Resolve({.flags = {.micro_batch_size = 0}}), {"--micro-batch-size"}));
  EXPECT_TRUE(
      IsRefused(Resolve({.flags = {.lr = std::numeric_limits<double>::quiet_NaN()}}), {"--lr"}));
  EXPECT_TRUE(IsRefused(Resolve({.config_text = R"({"train_micro_batch_size_per_gpu": 2})",
                                 .flags = {.batch_size = 255}}),
                        {"255 (from --batch-size)", "254 or 256"}));
  EXPECT_TRUE(IsRefused(Resolve({.overrides = {"stage"}}), {"--set stage", "KEY=VALUE"}));
  EXPECT_TRUE(IsRefused(Resolve({.overrides = {"stage=3"}}), {"zero_optimization.stage?"}));
  EXPECT_TRUE(IsRefused(Resolve({.overrides = {"fp16={1"}}), {"--set fp16", "not valid JSON"}));
  EXPECT_TRUE(IsRefused(Resolve({.overrides = {"optimizer.type=\xff"}}), {"(from --set)"}));
  EXPECT_TRUE(
      IsRefused(Resolve({.overrides = {"zero_optimization.stage=1"}, .flags = {.stage = 2}}),
                {"--stage contradicts", "--set"}));
}

TEST(ResolveConfig, WarnsOfARunThatWillDisappoint) {
  EXPECT_TRUE(Says(WarningsOf({.workers = 9}), {"8 micro-batch(es) for 9 workers"}));
  EXPECT_TRUE(Says(WarningsOf({.flags = {.warmup_steps = 50}, .steps = 50}),
                   {"warmup_num_steps = 50", "never reaches"}));
  EXPECT_EQ(WarningsOf({.flags = {.warmup_steps = 10}, .steps = 50}), "");
  EXPECT_EQ(WarningsOf({.steps = 2}), "");
  EXPECT_TRUE(Says(WarningsOf({.flags = {.lora_rank = 4}, .from_scratch = true}),
                   {"--from-scratch with LoRA"}));
  EXPECT_TRUE(Says(WarningsOf({.overrides = {"scheduler.params.total_num_steps=10"}, .steps = 50}),
                   {"total_num_steps = 10", "50 steps"}));
  EXPECT_TRUE(Says(
      WarningsOf({.config_text = R"({"train_batch_size": 4})", .flags = {.reproducible = true}}),
      {"follows the number of workers"}));
}

}  // namespace
}  // namespace zerod
