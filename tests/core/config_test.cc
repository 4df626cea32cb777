#include "core/config.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/config_keys.h"
#include "tests/core/support.h"

namespace zerod {
namespace {

using Fate = ConfigKey::Fate;
using Optimizer = OptimizerConfig::Kind;
using Shape = std::pair<int64_t, int64_t>;

absl::StatusOr<TrainConfig> Parse(std::string_view members, int workers = 1) {
  return ParseConfig(absl::StrCat("{", members, "}"), workers);
}

// The config that holds only `path`, whose wildcard stands for some key.
absl::StatusOr<TrainConfig> ParseOne(std::string_view path, std::string_view value) {
  std::string key(path);
  if (key.ends_with('*')) key.back() = 'x';
  return ParseConfig(WriteJson(Must(FlattenJson(value, key))), 1);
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

TEST(Config, RefusesParametersThatDoNotFitTheirType) {
  EXPECT_TRUE(IsRefused(ParseOptimizer("Adam", R"("momentum": 0.9)"), {"momentum", "to Adam"}));
  EXPECT_TRUE(IsRefused(ParseOptimizer("SGD", R"("eps": 0.1)"), {"eps", "to SGD"}));
  EXPECT_TRUE(IsRefused(ParseOptimizer("SGD", R"("nesterov": true)"), {"needs a momentum"}));
  EXPECT_TRUE(IsRefused(ParseOptimizer("Adam", R"("betas": [0.9, 1])"), {"betas", "below 1"}));
  EXPECT_TRUE(IsRefused(ParseOne("optimizer.params.lr", "1"), {"optimizer.type is missing"}));
  EXPECT_TRUE(IsRefused(ParseScheduler("WarmupDecayLR"), {"total_num_steps is missing"}));
  EXPECT_TRUE(IsRefused(ParseScheduler("WarmupLR", R"("total_num_steps": 9)"), {"to WarmupLR"}));
  EXPECT_TRUE(
      IsRefused(ParseScheduler("WarmupCosineLR", R"("total_num_steps": 9, "warmup_max_lr": 1)"),
                {"warmup_max_lr", "to WarmupCosineLR"}));
}

TEST(Config, AnUnknownOptimizerIsOneFaultWithItsParameters) {
  EXPECT_EQ(ParseOptimizer("Lamb", R"("max_coeff": 0.3)").status().message(),
            R"(optimizer.type = "Lamb" is not supported: it must be one of AdamW, Adam, SGD)");
}

TEST(Config, WarnsWhenTheSchedulerOverrulesTheOptimizersRate) {
  const TrainConfig config = Must(Parse(R"("optimizer": {"type": "SGD", "params": {"lr": 0.5}},
      "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9}})"));
  EXPECT_TRUE(Says(config.warnings.at(0), {"lr = 0.5 has no effect", "warmup_max_lr = 0.001"}));
}

TEST(Config, WithNoOptimizerAScheduleIsRelativeUnlessItNamesARate) {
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
  EXPECT_TRUE(IsRefused(ParseBatch(256, 2, 4, 7), {"steps = 4", "7 worker", "make it 56"}));
  EXPECT_TRUE(IsRefused(ParseBatch(10, 0, 2, 2), {"8 or 12"}));
  EXPECT_TRUE(IsRefused(ParseBatch(0, 9'000'000, 9'000'000, 65536), {"at most"}));
  EXPECT_TRUE(IsRefused(ParseBatch(8, 2, 0, 0), {"workers, not 0"}));
}

TEST(Config, AnUnknownOrMisplacedKeyGetsTheNearestRightOne) {
  for (const auto& [wrong, right] :
       std::map<std::string, std::string>{{"gradient_cliping", "gradient_clipping"},
                                          {"stage", "zero_optimization.stage"},
                                          {"optimizer.lr", "optimizer.params.lr"},
                                          {"fp16.gradient_clipping", "gradient_clipping"},
                                          {"fp16.enable", "fp16.enabled"},
                                          {"zero_optimisation.stage", "zero_optimization.stage"},
                                          {"tensorbord.enabled", "tensorboard.enabled"},
                                          {"train_step_batch_size", "train_batch_size"}}) {
    EXPECT_TRUE(IsRefused(ParseOne(wrong, "1"), {wrong, "did you mean " + right + "?"}));
  }
  EXPECT_TRUE(IsRefused(ParseOne("frobnicator.enabled", "1"), {"docs/config.md"}));
  EXPECT_TRUE(IsRefused(ParseOne("fp16", "true"), {"must be an object", "fp16.enabled"}));
}

TEST(Config, NamesEveryFaultAtOnce) {
  EXPECT_TRUE(
      IsRefused(Parse(R"("stge": 1, "zero_optimization": {"offload_param": {"device": "nvme"}})"),
                {"stge", R"(offload_param.device = "nvme" is not supported)"}));
}

TEST(Config, RefusesTextThatIsNotOnePlainObject) {
  EXPECT_TRUE(IsRefused(ParseConfig("{\n\"a\" 1}", 1), {"not valid JSON", "line 2"}));
  EXPECT_TRUE(IsRefused(ParseConfig("", 1), {"not valid JSON"}));
  EXPECT_TRUE(IsRefused(ParseConfig("[]", 1), {"must be a JSON object"}));
  EXPECT_TRUE(IsRefused(Parse(R"("gradient_clipping": 1e999)"), {"1e999"}));
  EXPECT_TRUE(IsRefused(Parse(R"("fp16": {}, "fp16": {"enabled": true})"), {"fp16 twice"}));
  EXPECT_TRUE(IsRefused(Parse(R"("a": )" + std::string(99999, '[') + std::string(99999, ']')),
                        {"nested too deeply"}));
  EXPECT_TRUE(IsRefused(ParseOne("train_batch_size", R"("auto")"), {"auto", "train_batch_size"}));
}

TEST(ConfigKeys, EachHonouredKeyRefusesAWrongTypeOrRange) {
  for (const ConfigKey& key : ConfigKeys()) {
    if (key.fate != Fate::kHonoured) continue;
    std::vector<std::string> values = {R"("text")", "[1]", "-1", "1e300"};
    if (key.type != ConfigKey::Type::kNumber) values.emplace_back("1.5");
    if (key.type != ConfigKey::Type::kBool) values.emplace_back("true");
    for (const std::string& value : values) {
      EXPECT_TRUE(IsRefused(ParseOne(key.path, value), {key.path, "must be"})) << value;
    }
  }
}

TEST(ConfigKeys, EachRefusedKeyIsRefusedUnlessItIsOff) {
  for (const ConfigKey& key : ConfigKeys()) {
    if (key.fate != Fate::kRefused) continue;
    EXPECT_TRUE(IsRefused(ParseOne(key.path, "2"), {"is not supported", key.reason})) << key.path;
    if (key.off.empty()) continue;
    const std::string section(key.path.substr(0, key.path.find('.')));
    FlatJson values = Must(FlattenJson(key.off, key.path));
    if (section == "optimizer") values["optimizer.type"] = JsonLeaf::String("Adam");
    if (section == "scheduler") values["scheduler.type"] = JsonLeaf::String("WarmupLR");
    EXPECT_TRUE(ParseConfig(WriteJson(values), 1).ok()) << key.path;
  }
}

TEST(ConfigKeys, ThoseWithNoEffectShareOneWarning) {
  const TrainConfig config = Must(Parse(R"("steps_per_print": 5, "_note": "x",
      "tensorboard": {"enabled": true, "job_name": "a"}, "zero_optimization": {"overlap_comm": true})"));
  EXPECT_EQ(config.warnings, std::vector<std::string>{
                                 "these config keys have no effect in zerod: _note, "
                                 "steps_per_print, tensorboard, zero_optimization.overlap_comm"});
}

// In the page's tables of keys, a row's first cell is a section, and its second the section's keys.
TEST(ConfigKeys, TheManualListsEachUnderItsFate) {
  const std::map<std::string, Fate> headings = {{"## Honoured keys", Fate::kHonoured},
                                                {"## Keys with no effect", Fate::kNoEffect},
                                                {"## Refused keys", Fate::kRefused}};
  std::map<std::string, Fate> documented;
  auto heading = headings.end();
  for (const std::string& line : ReadSourceLines("docs/config.md")) {
    if (line.starts_with("## ")) heading = headings.find(line);
    if (heading == headings.end() || !line.starts_with('|')) continue;
    const std::vector<std::string> cells = absl::StrSplit(line, '|');
    const std::vector<std::string> section = absl::StrSplit(cells.at(1), '`');
    const std::vector<std::string> names = absl::StrSplit(cells.at(2), '`');
    for (size_t i = 1; i < names.size(); i += 2) {
      documented[section.size() > 1 ? section[1] + "." + names[i] : names[i]] = heading->second;
    }
  }
  for (const ConfigKey& key : ConfigKeys()) {
    const auto entry = documented.extract(std::string(key.path));
    EXPECT_TRUE(entry && entry.mapped() == key.fate) << key.path;
  }
  for (const auto& [path, fate] : documented) ADD_FAILURE() << "no such key: " << path;
}

}  // namespace
}  // namespace zerod
