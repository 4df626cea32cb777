// The sections `optimizer` and `scheduler`.

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "core/config/config_keys.h"
#include "core/config/config_section.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

using Optimizer = OptimizerConfig::Kind;
using Schedule = ScheduleConfig::Kind;

// The type of the optimizer or the scheduler. Empty if the config has none.
absl::StatusOr<std::string> ReadType(const FlatJson& values, std::string_view section) {
  if (const JsonLeaf* type = FindLeaf(values, absl::StrCat(section, ".type"))) return type->string;
  if (!HasSection(values, absl::StrCat(section, ".params"))) return "";
  return InvalidConfig(section, ".type is missing: ", section, ".params needs it");
}

absl::Status Require(const ConfigSection& params, std::string_view name, std::string_view type) {
  if (params.Find(name) != nullptr) return absl::OkStatus();
  return InvalidConfig("scheduler.params.", name, " is missing: ", type, " needs it");
}

void ReadBetas(ConfigSection& params, OptimizerConfig& optimizer) {
  const JsonLeaf& betas = params.Get("betas", JsonLeaf::Pair(optimizer.beta1, optimizer.beta2));
  optimizer.beta1 = betas.items[0].number;
  optimizer.beta2 = betas.items[1].number;
}

void ReadMoments(ConfigSection& params, OptimizerConfig& optimizer) {
  ReadBetas(params, optimizer);
  optimizer.eps = params.Number("eps", optimizer.eps);
  optimizer.bias_correction = params.Flag("bias_correction", true);
}

absl::Status ReadSgd(ConfigSection& params, OptimizerConfig& optimizer) {
  optimizer.kind = Optimizer::kSgd;
  optimizer.momentum = params.Number("momentum", 0);
  optimizer.dampening = params.Number("dampening", 0);
  optimizer.nesterov = params.Flag("nesterov", false);
  if (!optimizer.nesterov || (optimizer.momentum > 0 && optimizer.dampening == 0)) {
    return absl::OkStatus();
  }
  return InvalidConfig(params.Describe("nesterov"), " needs a momentum above 0, and no dampening");
}

void ReadAdam(ConfigSection& params, std::string_view type, OptimizerConfig& optimizer,
              std::vector<std::string>& warnings) {
  // DeepSpeed's "Adam" is AdamW too, unless it is told otherwise.
  const bool adam_w_mode = params.Flag("adam_w_mode", true);
  const bool decoupled = adam_w_mode || type == "AdamW";
  if (decoupled && !adam_w_mode) {
    warnings.push_back(
        absl::StrCat(params.Describe("adam_w_mode"), " has no effect unless the type is Adam"));
  }
  optimizer.kind = decoupled ? Optimizer::kAdamW : Optimizer::kAdam;
  // torch.optim.AdamW is the one optimizer here that decays by default.
  if (params.Flag("torch_adam", false) && decoupled) optimizer.weight_decay = 0.01;
  ReadMoments(params, optimizer);
}

absl::Status ReadLamb(ConfigSection& params, OptimizerConfig& optimizer) {
  optimizer.kind = Optimizer::kLamb;
  ReadMoments(params, optimizer);
  optimizer.min_coeff = params.Number("min_coeff", optimizer.min_coeff);
  optimizer.max_coeff = params.Number("max_coeff", optimizer.max_coeff);
  if (optimizer.min_coeff <= optimizer.max_coeff) return absl::OkStatus();
  return InvalidConfig(params.Describe("min_coeff"), " is above ", params.Describe("max_coeff"));
}

// The schedule is that of `lr`, and the two other learning rates keep their ratios to it.
absl::Status ReadMuon(ConfigSection& params, bool has_lr, OptimizerConfig& optimizer) {
  optimizer.kind = Optimizer::kMuon;
  optimizer.nesterov = true;
  optimizer.momentum = params.Number("momentum", 0.95);
  if (optimizer.momentum == 1)
    return InvalidConfig(params.Describe("momentum"), " must be below 1");
  optimizer.beta2 = 0.95;
  ReadBetas(params, optimizer);
  optimizer.eps = params.Number("eps", 1e-10);
  const double muon_lr = params.Number("muon_lr", optimizer.lr);
  const double adam_lr = params.Number("adam_lr", has_lr ? optimizer.lr : 3e-4);
  if (optimizer.lr > 0) {
    optimizer.muon_lr_scale = muon_lr / optimizer.lr;
    optimizer.adam_lr_scale = adam_lr / optimizer.lr;
  } else if (muon_lr > 0 || adam_lr > 0) {
    return InvalidConfig(params.Describe("lr"), " must be above 0, as muon_lr or adam_lr is");
  }
  return absl::OkStatus();
}

absl::Status ReadWarmup(ConfigSection& params, std::string_view type, ScheduleConfig& schedule) {
  schedule.kind = type == "WarmupLR"        ? Schedule::kWarmup
                  : type == "WarmupDecayLR" ? Schedule::kWarmupDecay
                                            : Schedule::kWarmupCosine;
  schedule.warmup_steps = std::max<int64_t>(params.Whole("warmup_num_steps", 1000), 2);
  schedule.log_warmup = params.Choice("warmup_type", "log") == "log";
  if (schedule.kind != Schedule::kWarmup) {
    ZEROD_RETURN_IF_ERROR(Require(params, "total_num_steps", type));
    schedule.total_steps = params.Whole("total_num_steps", 0);
  }
  if (schedule.kind == Schedule::kWarmupCosine) {
    schedule.min_lr = schedule.max_lr * params.Number("warmup_min_ratio", 0);
    schedule.final_lr = schedule.max_lr * params.Number("cos_min_ratio", 1e-4);
    return absl::OkStatus();
  }
  schedule.min_lr = params.Number("warmup_min_lr", 0);
  // Only WarmupLR falls back on the optimizer's learning rate.
  const bool decays = schedule.kind == Schedule::kWarmupDecay;
  if (decays || !schedule.relative || params.Find("warmup_max_lr") != nullptr) {
    schedule.relative = false;
    schedule.max_lr = params.Number("warmup_max_lr", decays ? 1e-3 : schedule.max_lr);
  } else if (schedule.min_lr != 0) {
    return InvalidConfig(params.Describe("warmup_min_lr"),
                         " needs warmup_max_lr too, in a config with no optimizer");
  }
  return absl::OkStatus();
}

// `type` is linear, cosine, constant or wsd.
absl::Status ReadPlainSchedule(ConfigSection& params, std::string_view type,
                               ScheduleConfig& schedule) {
  schedule.kind = type == "cosine" ? Schedule::kCosine : Schedule::kLinear;
  schedule.warmup_steps = params.Whole("warmup_num_steps", 0);
  if (type == "constant") return absl::OkStatus();
  ZEROD_RETURN_IF_ERROR(Require(params, "total_num_steps", type));
  schedule.total_steps = params.Whole("total_num_steps", 0);
  schedule.decay_steps = std::max<int64_t>(schedule.total_steps - schedule.warmup_steps, 0);
  if (type != "wsd") return absl::OkStatus();
  schedule.decay_steps = std::min(schedule.decay_steps,
                                  params.Whole("decay_num_steps", (schedule.total_steps + 9) / 10));
  return absl::OkStatus();
}

// The user's own optimizer may have.
bool HasBetas(const TrainConfig& config) {
  const std::optional<OptimizerConfig>& optimizer = config.optimizer;
  return !optimizer ||
         (optimizer->kind != Optimizer::kSgd && optimizer->kind != Optimizer::kAdagrad);
}

void ReadCycledMomentum(ConfigSection& params, TrainConfig& config) {
  const std::optional<OptimizerConfig>& optimizer = config.optimizer;
  CycleConfig& cycle = config.schedule.cycle;
  cycle.cycle_momentum = params.Flag("cycle_momentum", true);
  cycle.min_momentum = params.Number("cycle_min_mom", cycle.min_momentum);
  cycle.max_momentum = params.Number("cycle_max_mom", cycle.max_momentum);
  cycle.momentum_decay = params.Number("decay_mom_rate", 0);
  const OptimizerConfig usual;
  if (cycle.cycle_momentum && optimizer &&
      (optimizer->beta1 != usual.beta1 || optimizer->beta2 != usual.beta2)) {
    config.warnings.emplace_back(
        "optimizer.params.betas has no effect: OneCycle sets them, unless "
        "scheduler.params.cycle_momentum is false");
  }
}

absl::Status ReadOneCycle(ConfigSection& params, TrainConfig& config) {
  ZEROD_RETURN_IF_ERROR(Require(params, "cycle_min_lr", "OneCycle"));
  ZEROD_RETURN_IF_ERROR(Require(params, "cycle_max_lr", "OneCycle"));
  ScheduleConfig& schedule = config.schedule;
  schedule.kind = Schedule::kOneCycle;
  schedule.relative = false;
  schedule.min_lr = params.Number("cycle_min_lr", 0);
  schedule.max_lr = params.Number("cycle_max_lr", 0);
  if (schedule.min_lr > schedule.max_lr) {
    config.warnings.push_back(absl::StrCat(params.Describe("cycle_min_lr"), " is above ",
                                           params.Describe("cycle_max_lr"),
                                           ": the learning rate falls first, and then rises"));
  }
  schedule.warmup_steps = params.Whole("cycle_first_step_size", 2000);
  schedule.total_steps =
      schedule.warmup_steps + params.Whole("cycle_second_step_size", schedule.warmup_steps);
  CycleConfig& cycle = schedule.cycle;
  cycle.stairs_up = params.Whole("cycle_first_stair_count", 0);
  cycle.stairs_down = params.Whole("cycle_second_stair_count", cycle.stairs_up);
  cycle.decay_steps = params.Whole("decay_step_size", 0);
  cycle.lr_decay = params.Number("decay_lr_rate", 0);
  if (HasBetas(config)) ReadCycledMomentum(params, config);
  return absl::OkStatus();
}

void ReadRangeTest(ConfigSection& params, ScheduleConfig& schedule) {
  schedule.kind = Schedule::kRangeTest;
  schedule.relative = false;
  schedule.max_lr = schedule.min_lr = params.Number("lr_range_test_min_lr", 1e-3);
  RangeTestConfig& test = schedule.range_test;
  test.interval = params.Whole("lr_range_test_step_size", test.interval);
  test.growth = params.Number("lr_range_test_step_rate", test.growth);
  test.staircase = params.Flag("lr_range_test_staircase", false);
}

}  // namespace

void ConfigSection::DropUnread(std::string_view type, std::vector<std::string>& warnings) {
  std::erase_if(values_, [&](const auto& entry) {
    const auto& [path, leaf] = entry;
    if (!IsUnder(path, path_) || read_.contains(path)) return false;
    if (FindKey(path)->fate != ConfigKey::Fate::kHonoured) return false;
    warnings.push_back(
        absl::StrCat(DescribeValue(path, leaf), " is ignored: it does not apply to ", type));
    return true;
  });
}

std::optional<std::string_view> SchedulersLrKey(const FlatJson& values) {
  const JsonLeaf* type = FindLeaf(values, "scheduler.type");
  for (const auto& [name, key] : {std::pair{"WarmupLR", "scheduler.params.warmup_max_lr"},
                                  {"WarmupDecayLR", "scheduler.params.warmup_max_lr"},
                                  {"OneCycle", "scheduler.params.cycle_max_lr"},
                                  {"LRRangeTest", "scheduler.params.lr_range_test_min_lr"}}) {
    if (type != nullptr && absl::EqualsIgnoreCase(type->string, name)) return key;
  }
  return std::nullopt;
}

OptimizerConfig ForParameter(OptimizerConfig config, std::string_view name, size_t dimensions) {
  if (config.kind != Optimizer::kMuon) return config;
  const bool is_matrix = dimensions > 1 && !absl::StrContainsIgnoreCase(name, "embed") &&
                         !absl::StrContainsIgnoreCase(name, "lm_head");
  if (!is_matrix) config.kind = Optimizer::kAdamW;
  config.lr *= is_matrix ? config.muon_lr_scale : config.adam_lr_scale;
  return config;
}

absl::Status ReadOptimizer(FlatJson& values, TrainConfig& config) {
  ZEROD_ASSIGN_OR_RETURN(const std::string type, ReadType(values, "optimizer"));
  if (type.empty()) return absl::OkStatus();
  ConfigSection params(values, "optimizer.params");
  OptimizerConfig& optimizer = config.optimizer.emplace();
  if (type == "Adagrad") optimizer.lr = 1e-2;
  if (type == "Muon") optimizer.lr = params.Find("muon_lr") ? params.Find("muon_lr")->number : 0.02;
  const JsonLeaf* peak = FindLeaf(values, SchedulersLrKey(values).value_or(kLrKey));
  const bool has_lr = peak != nullptr || params.Find("lr") != nullptr;
  optimizer.lr = params.Number("lr", peak != nullptr ? peak->number : optimizer.lr);
  if (type == "SGD") {
    ZEROD_RETURN_IF_ERROR(ReadSgd(params, optimizer));
  } else if (type == "Lion") {
    optimizer.kind = Optimizer::kLion;
    ReadBetas(params, optimizer);
  } else if (type == "Adagrad") {
    optimizer.kind = Optimizer::kAdagrad;
    optimizer.eps = params.Number("eps", 1e-10);
    optimizer.lr_decay = params.Number("lr_decay", 0);
    optimizer.initial_accumulator = params.Number("initial_accumulator_value", 0);
  } else if (type == "AdamW8bit") {
    optimizer.kind = Optimizer::kAdamW8bit;
    ReadMoments(params, optimizer);
  } else if (type == "Lamb") {
    ZEROD_RETURN_IF_ERROR(ReadLamb(params, optimizer));
  } else if (type == "Muon") {
    ZEROD_RETURN_IF_ERROR(ReadMuon(params, has_lr, optimizer));
  } else {
    ReadAdam(params, type, optimizer, config.warnings);
  }
  optimizer.weight_decay = params.Number("weight_decay", optimizer.weight_decay);
  params.DropUnread(type, config.warnings);
  return absl::OkStatus();
}

absl::Status ReadSchedule(FlatJson& values, TrainConfig& config) {
  ScheduleConfig& schedule = config.schedule;
  schedule.relative = !config.optimizer;
  schedule.max_lr = config.optimizer ? config.optimizer->lr : 1;
  ZEROD_ASSIGN_OR_RETURN(const std::string type, ReadType(values, "scheduler"));
  if (type.empty()) return absl::OkStatus();

  ConfigSection params(values, "scheduler.params");
  if (type == "OneCycle") {
    ZEROD_RETURN_IF_ERROR(ReadOneCycle(params, config));
  } else if (type == "LRRangeTest") {
    ReadRangeTest(params, schedule);
  } else if (type.starts_with("Warmup")) {
    ZEROD_RETURN_IF_ERROR(ReadWarmup(params, type, schedule));
  } else {
    ZEROD_RETURN_IF_ERROR(ReadPlainSchedule(params, type, schedule));
  }
  const std::optional<std::string_view> key = SchedulersLrKey(values);
  if (key && config.optimizer && config.optimizer->lr != schedule.max_lr) {
    config.warnings.push_back(absl::StrCat(DescribeValue(kLrKey, *FindLeaf(values, kLrKey)),
                                           " has no effect: ", type, " goes by ",
                                           DescribeValue(*key, *FindLeaf(values, *key))));
  }
  params.DropUnread(type == "OneCycle" && !HasBetas(config) ? "OneCycle with this optimizer" : type,
                    config.warnings);
  return absl::OkStatus();
}

}  // namespace zerod
