#include "core/config/config.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/core/support.h"

namespace zerod {
namespace {

using Optimizer = OptimizerConfig::Kind;
using Shape = std::pair<int64_t, int64_t>;

absl::StatusOr<TrainConfig> Parse(std::string_view members, int workers = 1) {
  return ParseConfig(absl::StrCat("{", members, "}"), workers);
}

absl::StatusOr<TrainConfig> ParseOne(std::string_view path, std::string_view value) {
  return ParseConfig(WriteJson(Must(FlattenJson(value, path))), 1);
}

absl::StatusOr<TrainConfig> ParseOptimizer(std::string_view type, std::string_view params = "") {
  return Parse(absl::StrCat(R"("optimizer": {"type": ")", type, R"(", "params": {)", params, "}}"));
}

absl::StatusOr<TrainConfig> ParseScheduler(std::string_view type, std::string_view params = "") {
  return Parse(absl::StrCat(R"("scheduler": {"type": ")", type, R"(", "params": {)", params, "}}"));
}

// 0 leaves a key out.
absl::StatusOr<Shape> ParseBatch(int batch, int micro, int accumulation, int workers) {
  const auto text = [](int n) { return n == 0 ? "null" : std::to_string(n); };
  const auto config =
      Parse(absl::StrCat(R"("train_batch_size": )", text(batch),
                         R"(, "train_micro_batch_size_per_gpu": )", text(micro),
                         R"(, "gradient_accumulation_steps": )", text(accumulation)),
            workers);
  if (!config.ok()) return config.status();
  return Shape{config->batch.rows, config->batch.micro_batches};
}

TEST(Config, AnEmptyOneHasDeepSpeedsDefaults) {
  const TrainConfig config = Must(Parse(""));
  EXPECT_EQ(config.precision, Precision::kFp32);
  EXPECT_EQ(config.gradient_clipping, 1);
  EXPECT_EQ(config.zero.stage, 0);
  EXPECT_EQ(config.zero.persistence_threshold, 100000);
  EXPECT_TRUE(config.zero.prefetch && config.check_overflow && config.warnings.empty());
  EXPECT_FALSE(config.optimizer || config.seed || config.loss_scale.dynamic);
  EXPECT_EQ(config.loss_scale.initial, 1);
}

TEST(Config, Fp16HasDeepSpeedsDynamicScale) {
  const LossScaleConfig scale = Must(Parse(R"("fp16": {"enabled": true})")).loss_scale;
  EXPECT_TRUE(scale.dynamic);
  EXPECT_EQ(scale.initial, 65536);
  EXPECT_EQ(scale.window, 1000);
  EXPECT_EQ(scale.hysteresis, 2);
  EXPECT_EQ(scale.minimum, 1);
}

TEST(Config, APrecisionThatIsOffLendsNoSettings) {
  EXPECT_EQ(
      Must(Parse(R"("fp16": {"loss_scale": 8}, "bf16": {"enabled": true})")).loss_scale.initial, 1);
  EXPECT_TRUE(Must(Parse(R"("bf16": {"check_grad_overflow": false})")).check_overflow);
}

TEST(Config, RefusesPrecisionSettingsThatCannotWork) {
  EXPECT_TRUE(IsRefused(Parse(R"("fp16": {"enabled": true}, "bf16": {"enabled": true})"),
                        {"fp16.enabled", "bf16.enabled"}));
  EXPECT_TRUE(IsRefused(Parse(R"("fp16": {"enabled": true, "loss_scale_window": 0})"),
                        {"fp16.loss_scale_window", "above 0"}));
  EXPECT_TRUE(IsRefused(Parse(R"("fp16": {"enabled": true, "min_loss_scale": 1e6})"),
                        {"fp16.min_loss_scale", "65536"}));
  EXPECT_TRUE(Parse(R"("fp16": {"enabled": true, "loss_scale": 8, "loss_scale_window": 0})").ok());
}

TEST(Config, ReadsShardingFp8AndOwnKeysAmidComments) {
  const TrainConfig config = Must(Parse(R"(
      // A comment.
      "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"},
          "offload_param": {"device": "cpu"}, "stage3_prefetch_bucket_size": 0,
          "stage3_param_persistence_threshold": 5e8 /* whole */},
      "fp8": {"enabled": true, "amax_history_len": 4, "amax_compute_algo": "most_recent"},
      "activation_checkpointing": {"cpu_checkpointing": true, "number_checkpoints": null},
      "zerod": {"seed": 18446744073709551615, "recompute": true, "max_consecutive_skips": 7})"));
  EXPECT_EQ(config.zero.stage, 3);
  EXPECT_TRUE(config.zero.offload_optimizer && config.zero.offload_param && !config.zero.prefetch);
  EXPECT_EQ(config.zero.persistence_threshold, 500'000'000);
  EXPECT_TRUE(config.fp8.enabled && config.fp8.use_latest);
  EXPECT_EQ(config.fp8.history, 4);
  EXPECT_TRUE(config.cpu_checkpointing && config.recompute && config.warnings.empty());
  EXPECT_EQ(config.seed, ~uint64_t{0});
  EXPECT_EQ(config.max_consecutive_skips, 7);
  EXPECT_EQ(Must(Parse(R"("zerod": {"reproducible": true})")).seed, 42);
  EXPECT_EQ(Must(Parse(R"("zerod": {"seed": 1e3})")).seed, 1000);
}

TEST(Config, AShardSizeCountsIfItDividesTheWorkers) {
  const auto parse = [](int workers) {
    return Must(ParseConfig(
        R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "zero_optimization": {"mics_shard_size": 4}})",
        workers));
  };
  EXPECT_EQ(parse(8).zero.shard_size, 4);
  EXPECT_EQ(parse(4).zero.shard_size, 0);
  EXPECT_TRUE(parse(8).warnings.empty() && parse(3).warnings.empty());
  EXPECT_EQ(parse(7).zero.shard_size, 0);
  EXPECT_THAT(parse(7).warnings, testing::ElementsAre(testing::HasSubstr("does not divide 7")));
}

TEST(Config, OffloadBelowItsStageIsOffWithAWarning) {
  const TrainConfig config =
      Must(Parse(R"("zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}})"));
  EXPECT_FALSE(config.zero.offload_param);
  EXPECT_TRUE(Says(config.warnings.at(0), {"offload_param.device", "below stage 3"}));
}

TEST(Config, OlderNamesOfKeysWork) {
  const TrainConfig config = Must(Parse(R"("bfloat16": {"enabled": true}, "zero_optimization":
      {"stage": 3, "cpu_offload": true, "param_persistence_threshold": 9})"));
  EXPECT_EQ(config.precision, Precision::kBf16);
  EXPECT_TRUE(config.zero.offload_optimizer && !config.zero.offload_param);
  EXPECT_EQ(config.zero.persistence_threshold, 9);
  EXPECT_EQ(Must(Parse(R"("zero_optimization": true)")).zero.stage, 1);
  EXPECT_TRUE(IsRefused(Parse(R"("bfloat16": {"enabled": true}, "bf16": {"enabled": false})"),
                        {"bfloat16.enabled", "contradicts"}));
}

TEST(Config, AdamDecaysTheWeightUnlessToldOtherwise) {
  const auto read = [](std::string_view type, std::string_view params) {
    const OptimizerConfig optimizer = Must(ParseOptimizer(type, params)).optimizer.value();
    return std::pair{optimizer.kind, optimizer.weight_decay};
  };
  EXPECT_EQ(read("adam", ""), std::pair(Optimizer::kAdamW, 0.0));
  EXPECT_EQ(read("AdamW", ""), std::pair(Optimizer::kAdamW, 0.0));
  EXPECT_EQ(read("AdamW", R"("adam_w_mode": false)"), std::pair(Optimizer::kAdamW, 0.0));
  EXPECT_EQ(read("Adam", R"("torch_adam": true)"), std::pair(Optimizer::kAdamW, 0.01));
  EXPECT_EQ(read("Adam", R"("torch_adam": true, "adam_w_mode": false)"),
            std::pair(Optimizer::kAdam, 0.0));
}

TEST(Config, ReadsEachOptimizersParameters) {
  const TrainConfig adam = Must(ParseOptimizer("Adam", R"("lr": 0.5, "betas": [0.8, 0.95],
      "eps": 1e-6, "weight_decay": 0.1, "bias_correction": false)"));
  EXPECT_EQ(adam.schedule.max_lr, 0.5);
  EXPECT_EQ(adam.optimizer->beta1, 0.8);
  EXPECT_EQ(adam.optimizer->beta2, 0.95);
  EXPECT_EQ(adam.optimizer->eps, 1e-6);
  EXPECT_EQ(adam.optimizer->weight_decay, 0.1);
  EXPECT_FALSE(adam.optimizer->bias_correction || adam.schedule.relative);
  const TrainConfig sgd = Must(ParseOptimizer("SGD", R"("momentum": 0.9, "dampening": 0.5)"));
  EXPECT_EQ(sgd.optimizer->kind, Optimizer::kSgd);
  EXPECT_EQ(sgd.optimizer->lr, 1e-3);
  EXPECT_EQ(sgd.optimizer->momentum, 0.9);
  EXPECT_EQ(sgd.optimizer->dampening, 0.5);
  EXPECT_TRUE(
      Must(ParseOptimizer("SGD", R"("momentum": 0.9, "nesterov": true)")).optimizer->nesterov);
}

TEST(Config, LionAndAdagradHaveDeepSpeedsDefaults) {
  const OptimizerConfig lion = Must(ParseOptimizer("lion")).optimizer.value();
  EXPECT_EQ(std::tuple(lion.kind, lion.lr, lion.beta1, lion.beta2, lion.weight_decay),
            std::tuple(Optimizer::kLion, 1e-3, 0.9, 0.999, 0.0));
  const OptimizerConfig adagrad = Must(ParseOptimizer("Adagrad")).optimizer.value();
  EXPECT_EQ(std::tuple(adagrad.kind, adagrad.lr, adagrad.eps),
            std::tuple(Optimizer::kAdagrad, 1e-2, 1e-10));
}

TEST(Config, WarnsOfAParameterOfAnotherType) {
  const auto warning = [](const absl::StatusOr<TrainConfig>& config) {
    return Must(config).warnings.at(0);
  };
  EXPECT_TRUE(Says(warning(ParseOptimizer("Adam", R"("momentum": 0.9)")), {"momentum", "to Adam"}));
  EXPECT_TRUE(Says(warning(ParseOptimizer("Lion", R"("eps": 0.1)")), {"eps", "to Lion"}));
  EXPECT_TRUE(
      Says(warning(ParseScheduler("WarmupLR", R"("total_num_steps": 9)")), {"to WarmupLR"}));
  EXPECT_TRUE(
      Says(warning(ParseScheduler("WarmupCosineLR", R"("total_num_steps": 9, "warmup_max_lr": 1)")),
           {"warmup_max_lr", "to WarmupCosineLR"}));
}

TEST(Config, RefusesAnOptimizerOrAScheduleThatCannotWork) {
  EXPECT_TRUE(IsRefused(ParseOptimizer("SGD", R"("nesterov": true)"), {"needs a momentum"}));
  EXPECT_TRUE(IsRefused(ParseOptimizer("Adam", R"("betas": [0.9, 1])"), {"betas", "below 1"}));
  EXPECT_TRUE(IsRefused(ParseOne("optimizer.params.lr", "1"), {"optimizer.type is missing"}));
  EXPECT_TRUE(IsRefused(ParseScheduler("WarmupDecayLR"), {"total_num_steps is missing"}));
  EXPECT_TRUE(
      IsRefused(ParseScheduler("OneCycle", R"("cycle_min_lr": 1)"), {"cycle_max_lr is missing"}));
}

TEST(Config, AnUnknownOptimizerIsOneFaultWithItsParameters) {
  EXPECT_EQ(
      ParseOptimizer("Shampoo", R"("block": 3)").status().message(),
      R"(optimizer.type = "Shampoo" is not supported: it must be one of AdamW, Adam, AdamW8bit, )"
      "Muon, Lamb, SGD, Lion, Adagrad. To train with the first, add --set optimizer.type=AdamW");
}

TEST(Config, MuonHasDeepSpeedsRatesAndLeavesTablesAndVectorsToAdamW) {
  for (const auto& [params, muon_lr, adam_lr] :
       {std::tuple{"", 0.02, 3e-4},
        {R"("lr": 0.5)", 0.5, 0.5},
        {R"("muon_lr": 0.5)", 0.5, 3e-4},
        {R"("lr": 1, "muon_lr": 2, "adam_lr": 3)", 2, 3}}) {
    const OptimizerConfig config = ParseOptimizer("Muon", params)->optimizer.value();
    EXPECT_EQ(ForParameter(config, "q_proj.weight", 2).kind, OptimizerConfig::Kind::kMuon);
    EXPECT_DOUBLE_EQ(ForParameter(config, "q_proj.weight", 2).lr, muon_lr);
    for (const auto& [name, dimensions] :
         {std::pair{"Embedding.weight", 2}, {"lm_head.weight", 2}, {"bias", 1}}) {
      EXPECT_EQ(ForParameter(config, name, dimensions).kind, OptimizerConfig::Kind::kAdamW);
      EXPECT_DOUBLE_EQ(ForParameter(config, name, dimensions).lr, adam_lr);
    }
  }
  EXPECT_TRUE(IsRefused(ParseOptimizer("Muon", R"("momentum": 1)"), {"momentum", "below 1"}));
  EXPECT_TRUE(IsRefused(ParseOptimizer("Muon", R"("lr": 0, "muon_lr": 1)"), {"lr", "above 0"}));
  EXPECT_TRUE(IsRefused(ParseOptimizer("Lamb", R"("min_coeff": 11)"), {"min_coeff", "max_coeff"}));
}

TEST(Config, AdvisesTheChoiceThatIsNearestToAnUnknownOne) {
  for (const auto& [wrong, nearest] : {std::pair{"CosineAnnealingLR", "type=cosine"},
                                       {"constant_with_warmup", "type=constant"},
                                       {"warmup_stable_decay", "type=wsd"},
                                       {"OneCycleLR", "type=OneCycle"}}) {
    EXPECT_TRUE(ParseScheduler(wrong, "").status().message().ends_with(nearest)) << wrong;
  }
}

TEST(Config, WarnsWhenTheSchedulerOverrulesTheOptimizersLearningRate) {
  const TrainConfig config = Must(Parse(R"("optimizer": {"type": "SGD", "params": {"lr": 0.5}},
      "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9}})"));
  EXPECT_TRUE(Says(config.warnings.at(0), {"lr = 0.5 has no effect", "warmup_max_lr = 0.001"}));
}

TEST(Config, WithNoOptimizerAScheduleIsRelativeUnlessItNamesALearningRate) {
  for (const TrainConfig& config :
       {Must(Parse("")), Must(ParseScheduler("WarmupLR")),
        Must(ParseScheduler("WarmupCosineLR", R"("total_num_steps": 9)"))}) {
    EXPECT_TRUE(config.schedule.relative);
    EXPECT_EQ(config.schedule.max_lr, 1);
  }
  EXPECT_FALSE(Must(ParseScheduler("WarmupLR", R"("warmup_max_lr": 0.1)")).schedule.relative);
  EXPECT_TRUE(IsRefused(ParseScheduler("WarmupLR", R"("warmup_min_lr": 0.1)"), {"warmup_max_lr"}));
}

TEST(Config, AnyOfTheBatchKeysGiveTheShape) {
  EXPECT_EQ(Must(ParseBatch(0, 0, 0, 3)), Shape(1, 3));
  EXPECT_EQ(Must(ParseBatch(0, 0, 2, 3)), Shape(1, 6));
  EXPECT_EQ(Must(ParseBatch(0, 4, 0, 3)), Shape(4, 3));
  EXPECT_EQ(Must(ParseBatch(0, 4, 2, 3)), Shape(4, 6));
  EXPECT_EQ(Must(ParseBatch(24, 0, 0, 3)), Shape(8, 3));
  EXPECT_EQ(Must(ParseBatch(24, 0, 2, 3)), Shape(4, 6));
  EXPECT_EQ(Must(ParseBatch(24, 4, 2, 3)), Shape(4, 6));
}

TEST(Config, TheBatchNeedNotDivideAmongTheWorkers) {
  EXPECT_EQ(Must(ParseBatch(256, 2, 0, 7)), Shape(2, 128));
  EXPECT_EQ(Must(ParseBatch(256, 0, 0, 7)), Shape(32, 8));
  EXPECT_EQ(Must(ParseBatch(2, 0, 0, 7)), Shape(1, 2));
}

TEST(Config, BatchKeysThatDisagreeGetTheNearestValuesThatWork) {
  EXPECT_TRUE(IsRefused(ParseBatch(255, 2, 0, 7), {"train_batch_size = 255", "254 or 256"}));
  EXPECT_TRUE(IsRefused(ParseBatch(256, 2, 4, 7),
                        {"= 256 (from the config)", "= 2 (from the config)",
                         "steps = 4 (from the config)", "7 worker", "make it 56"}));
  EXPECT_TRUE(IsRefused(ParseBatch(10, 0, 2, 2), {"8 or 12"}));
  EXPECT_TRUE(IsRefused(ParseBatch(0, 9'000'000, 9'000'000, 65536), {"at most"}));
  EXPECT_TRUE(IsRefused(ParseBatch(8, 2, 0, 0), {"workers, not 0"}));
}

TEST(Config, WorkersThatWouldShareAModelCountAsOneInTheBatch) {
  const TrainConfig config = Must(Parse(R"("tensor_parallel": {"autotp_size": 4},
      "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3)",
                                        8));
  EXPECT_EQ(config.batch.micro_batches, 6);
  EXPECT_TRUE(Says(config.warnings.at(0), {"autotp_size = 4", "count as one"}));
}

TEST(Config, NamesEveryFaultAtOnce) {
  EXPECT_TRUE(IsRefused(Parse(R"("amp": {"enabled": true}, "zero_optimization": {"stage": 4})"),
                        {"amp.enabled = true is not supported", "stage = 4 must be"}));
}

TEST(Config, MeansTheSameHoweverItWasTypedOrSaved) {
  const std::string plain = R"({"zero_optimization": {"stage": 2}, "bf16": {"enabled": true},
      "optimizer": {"type": "Adam", "params": {"lr": 0.5, "betas": [0.25, 0.5]}},
      "tensorboard": {"job_name": "it's #1, // \"é\",}"}})";
  std::string little_endian = "\xff\xfe";
  std::string big_endian = "\xfe\xff";
  for (const char c : absl::StrReplaceAll(plain, {{"é", "\xe9"}})) {
    little_endian += {c, '\0'};
    big_endian += {'\0', c};
  }
  for (const std::string& text :
       {plain, "\xef\xbb\xbf" + absl::StrReplaceAll(plain, {{"\n", "\r\n"}}), little_endian,
        big_endian, std::string(R"({  # Python's.
            'zero_optimization': {'stage': '2',}, 'bf16': {'enabled': True}, 'fp16': None,
            'optimizer': {'type': 'adam', 'params': {'lr': "5e-1", 'betas': ['0.25', '0.5',],},},
            'tensorboard': {'job_name': 'it\'s #1, // "é",}'},  // A last comma.
        })"),
        std::string(R"(// Hjson's.
        {
          zero_optimization: {stage: 2.0 /* sharded, "twice" */}
          bf16: {enabled: 1}
          optimizer: {
            type: Adam  // Decoupled.
            params: {lr: .5, betas: [
              0.25
              0.5
            ]}
          }
          tensorboard: {job_name: "it's #1, // \"\u00e9\",}"}
        })")}) {
    const TrainConfig config = Must(ParseConfig(text, 1));
    EXPECT_EQ(config.zero.stage, 2);
    EXPECT_EQ(config.precision, Precision::kBf16);
    EXPECT_EQ(config.optimizer->lr, 0.5);
    EXPECT_EQ(config.optimizer->beta1, 0.25);
    EXPECT_EQ(config.tensorboard.job_name, R"(it's #1, // "é",})");
    EXPECT_TRUE(config.warnings.empty());
  }
}

TEST(Config, ReadsLorasAndTensorBoardsKeys) {
  const LoraConfig lora =
      Must(ParseOne("zerod.lora", R"({"rank": 4, "target_modules": "a, b.c"})")).lora;
  EXPECT_EQ(lora.alpha, 8);
  EXPECT_EQ(lora.target_modules, (std::vector<std::string>{"a", "b.c"}));
  EXPECT_TRUE(IsRefused(ParseOne("zerod.lora.alpha", "4"), {"need a rank"}));
  const TensorBoardConfig board =
      Must(ParseOne("tensorboard", R"({"enabled": true, "output_path": "1"})")).tensorboard;
  EXPECT_TRUE(board.enabled);
  EXPECT_EQ(board.output_path + board.job_name, "1DeepSpeedJobName");
}

TEST(Config, RefusesTextThatIsNotOnePlainObject) {
  EXPECT_TRUE(IsRefused(ParseConfig("{\n\"a\" 1}", 1), {"not valid JSON", "line 2"}));
  for (const char* members :
       {R"("a": 1 "b": 2)", R"("a": 1,,)", ",", R"("a": "b)", R"("a": 1 /*)", R"("a": )"}) {
    EXPECT_TRUE(IsRefused(Parse(members), {"not valid JSON"})) << members;
  }
  EXPECT_TRUE(IsRefused(ParseConfig("", 1), {"not valid JSON"}));
  EXPECT_TRUE(IsRefused(ParseConfig("[]", 1), {"must be a JSON object"}));
  EXPECT_TRUE(IsRefused(Parse(R"("gradient_clipping": 1e999)"), {"1e999"}));
  EXPECT_TRUE(IsRefused(Parse(R"("fp16": {}, "fp16": {"enabled": true})"), {"fp16 twice"}));
  EXPECT_TRUE(IsRefused(Parse(R"("a": )" + std::string(99999, '[') + std::string(99999, ']')),
                        {"nested too deeply"}));
  EXPECT_TRUE(IsRefused(ParseOne("train_batch_size", R"("auto")"), {"auto", "train_batch_size"}));
}

}  // namespace
}  // namespace zerod
