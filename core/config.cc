#include "core/config.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/config_values.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// The checked values under one path. Reading a missing one stores the default that it takes.
class Section {
 public:
  Section(FlatJson& values, std::string_view path) : values_(values), path_(path) {}

  const JsonLeaf* Find(std::string_view name) const { return FindLeaf(values_, Path(name)); }
  std::string Describe(std::string_view name) const {
    return DescribeValue(Path(name), *Find(name));
  }

  const JsonLeaf& Get(std::string_view name, const JsonLeaf& fallback) {
    return values_.try_emplace(Path(name), fallback).first->second;
  }
  bool Flag(std::string_view name, bool fallback) {
    return Get(name, JsonLeaf::Bool(fallback)).is_true();
  }
  int64_t Whole(std::string_view name, int64_t fallback) {
    return Get(name, JsonLeaf::Whole(fallback)).whole();
  }
  double Number(std::string_view name, double fallback) {
    return Get(name, JsonLeaf::Number(fallback)).number;
  }
  std::string Choice(std::string_view name, std::string_view fallback) {
    return Get(name, JsonLeaf::String(fallback)).string;
  }

  absl::Status Forbid(std::initializer_list<std::string_view> names, std::string_view type) const {
    for (const std::string_view name : names) {
      if (Find(name)) return Invalid(Describe(name), " does not apply to ", type, ": remove it");
    }
    return absl::OkStatus();
  }

 private:
  std::string Path(std::string_view name) const { return absl::StrCat(path_, ".", name); }

  FlatJson& values_;
  std::string_view path_;
};

// The type of the optimizer or the scheduler. Empty if the config has none.
absl::StatusOr<std::string> ReadType(const FlatJson& values, std::string_view section) {
  if (const JsonLeaf* type = FindLeaf(values, absl::StrCat(section, ".type"))) return type->string;
  if (!HasSection(values, absl::StrCat(section, ".params"))) return "";
  return Invalid(section, ".type is missing: ", section, ".params needs it");
}

absl::Status ReadOptimizer(FlatJson& values, TrainConfig& config) {
  ZEROD_ASSIGN_OR_RETURN(const std::string type, ReadType(values, "optimizer"));
  if (type.empty()) return absl::OkStatus();
  Section params(values, "optimizer.params");
  OptimizerConfig& optimizer = config.optimizer.emplace();
  const JsonLeaf* peak = FindLeaf(values, "scheduler.params.warmup_max_lr");
  optimizer.lr = params.Number("lr", peak != nullptr ? peak->number : optimizer.lr);

  if (type == "SGD") {
    optimizer.kind = OptimizerConfig::Kind::kSgd;
    optimizer.weight_decay = params.Number("weight_decay", 0);
    optimizer.momentum = params.Number("momentum", 0);
    optimizer.dampening = params.Number("dampening", 0);
    optimizer.nesterov = params.Flag("nesterov", false);
    if (optimizer.nesterov && (optimizer.momentum == 0 || optimizer.dampening != 0)) {
      return Invalid(params.Describe("nesterov"), " needs a momentum above 0, and no dampening");
    }
    return params.Forbid({"betas", "eps", "bias_correction", "adam_w_mode", "torch_adam"}, type);
  }

  // DeepSpeed's "Adam" is AdamW too, unless it is told otherwise.
  const bool adam_w_mode = params.Flag("adam_w_mode", true);
  const bool decoupled = adam_w_mode || type == "AdamW";
  if (decoupled && !adam_w_mode) {
    config.warnings.push_back(
        absl::StrCat(params.Describe("adam_w_mode"), " has no effect unless the type is Adam"));
  }
  optimizer.kind = decoupled ? OptimizerConfig::Kind::kAdamW : OptimizerConfig::Kind::kAdam;
  // torch.optim.AdamW is the one optimizer here that decays by default.
  const bool torch_adamw = params.Flag("torch_adam", false) && decoupled;
  optimizer.weight_decay = params.Number("weight_decay", torch_adamw ? 0.01 : 0);
  const JsonLeaf& betas = params.Get("betas", JsonLeaf::Pair(optimizer.beta1, optimizer.beta2));
  optimizer.beta1 = betas.items[0].number;
  optimizer.beta2 = betas.items[1].number;
  optimizer.eps = params.Number("eps", optimizer.eps);
  optimizer.bias_correction = params.Flag("bias_correction", true);
  return params.Forbid({"momentum", "dampening", "nesterov"}, type);
}

absl::Status ReadSchedule(FlatJson& values, TrainConfig& config) {
  using Kind = ScheduleConfig::Kind;
  ScheduleConfig& schedule = config.schedule;
  schedule.relative = !config.optimizer;
  schedule.max_lr = config.optimizer ? config.optimizer->lr : 1;
  ZEROD_ASSIGN_OR_RETURN(const std::string type, ReadType(values, "scheduler"));
  if (type.empty()) return absl::OkStatus();

  Section params(values, "scheduler.params");
  schedule.kind = type == "WarmupLR"        ? Kind::kWarmup
                  : type == "WarmupDecayLR" ? Kind::kWarmupDecay
                                            : Kind::kWarmupCosine;
  schedule.warmup_steps = std::max<int64_t>(params.Whole("warmup_num_steps", 1000), 2);
  schedule.log_warmup = params.Choice("warmup_type", "log") == "log";
  if (schedule.kind == Kind::kWarmup) {
    ZEROD_RETURN_IF_ERROR(params.Forbid({"total_num_steps"}, type));
  } else if (const JsonLeaf* total = params.Find("total_num_steps")) {
    schedule.total_steps = total->whole();
  } else {
    return Invalid("scheduler.params.total_num_steps is missing: ", type, " needs it");
  }

  if (schedule.kind == Kind::kWarmupCosine) {
    schedule.min_lr = schedule.max_lr * params.Number("warmup_min_ratio", 0);
    schedule.final_lr = schedule.max_lr * params.Number("cos_min_ratio", 1e-4);
    return params.Forbid({"warmup_min_lr", "warmup_max_lr"}, type);
  }
  schedule.min_lr = params.Number("warmup_min_lr", 0);
  // Only WarmupLR falls back on the optimizer's rate.
  if (schedule.kind == Kind::kWarmupDecay || config.optimizer || params.Find("warmup_max_lr")) {
    schedule.relative = false;
    schedule.max_lr =
        params.Number("warmup_max_lr", schedule.kind == Kind::kWarmup ? schedule.max_lr : 1e-3);
  } else if (schedule.min_lr != 0) {
    return Invalid(params.Describe("warmup_min_lr"),
                   " needs warmup_max_lr too, in a config with no optimizer");
  }
  if (config.optimizer && config.optimizer->lr != schedule.max_lr) {
    config.warnings.push_back(absl::StrCat(Section(values, "optimizer.params").Describe("lr"),
                                           " has no effect: ", type, " rises to ",
                                           params.Describe("warmup_max_lr")));
  }
  return params.Forbid({"warmup_min_ratio", "cos_min_ratio"}, type);
}

absl::Status ReadLossScale(Section& fp16, LossScaleConfig& scale) {
  scale.initial = fp16.Number("loss_scale", 0);
  scale.dynamic = scale.initial == 0;
  if (!scale.dynamic) return absl::OkStatus();
  scale.initial = std::ldexp(1, static_cast<int>(fp16.Whole("initial_scale_power", 16)));
  scale.window = fp16.Whole("loss_scale_window", scale.window);
  scale.hysteresis = static_cast<int>(fp16.Whole("hysteresis", scale.hysteresis));
  scale.consecutive_hysteresis = fp16.Flag("consecutive_hysteresis", false);
  scale.minimum = fp16.Number("min_loss_scale", scale.minimum);
  for (const std::string_view name : {"loss_scale_window", "hysteresis", "min_loss_scale"}) {
    if (fp16.Find(name)->number == 0) {
      return Invalid(fp16.Describe(name), " must be above 0 for a dynamic loss scale");
    }
  }
  if (scale.minimum > scale.initial) {
    return Invalid(fp16.Describe("min_loss_scale"), " is above the first scale, which ",
                   fp16.Describe("initial_scale_power"), " makes ", scale.initial);
  }
  return absl::OkStatus();
}

absl::Status ReadPrecision(FlatJson& values, TrainConfig& config) {
  Section fp8(values, "fp8");
  config.fp8.enabled = fp8.Flag("enabled", false);
  config.fp8.history = static_cast<int>(fp8.Whole("amax_history_len", config.fp8.history));
  config.fp8.use_latest = fp8.Choice("amax_compute_algo", "max") == "most_recent";

  Section fp16(values, "fp16");
  Section bf16(values, "bf16");
  if (bf16.Flag("enabled", false)) {
    config.precision = Precision::kBf16;
    config.check_overflow = bf16.Flag("check_grad_overflow", true);
  }
  if (!fp16.Flag("enabled", false)) return absl::OkStatus();
  if (config.precision == Precision::kBf16) {
    return Invalid(fp16.Describe("enabled"), " and ", bf16.Describe("enabled"), ": choose one");
  }
  config.precision = Precision::kFp16;
  return ReadLossScale(fp16, config.loss_scale);
}

void ReadZero(FlatJson& values, TrainConfig& config) {
  Section section(values, "zero_optimization");
  ZeroConfig& zero = config.zero;
  zero.stage = static_cast<int>(section.Whole("stage", 0));
  const auto offloads = [&](std::string_view name, int first_stage) {
    if (section.Choice(name, "none") == "none") return false;
    if (zero.stage >= first_stage) return true;
    config.warnings.push_back(
        absl::StrCat(section.Describe(name), " has no effect below stage ", first_stage));
    return false;
  };
  zero.offload_optimizer = offloads("offload_optimizer.device", 1);
  zero.offload_param = offloads("offload_param.device", 3);
  zero.prefetch = section.Whole("stage3_prefetch_bucket_size", 50'000'000) > 0;
  zero.persistence_threshold =
      section.Whole("stage3_param_persistence_threshold", zero.persistence_threshold);
}

// It stores no default, since where the events go is no part of a job.
TensorBoardConfig ReadTensorBoard(FlatJson& values) {
  const Section section(values, "tensorboard");
  TensorBoardConfig board;
  if (const JsonLeaf* enabled = section.Find("enabled")) board.enabled = enabled->is_true();
  if (const JsonLeaf* path = section.Find("output_path")) board.output_path = path->string;
  if (const JsonLeaf* name = section.Find("job_name")) board.job_name = name->string;
  return board;
}

absl::Status ReadLora(FlatJson& values, LoraConfig& lora) {
  Section section(values, "zerod.lora");
  const JsonLeaf* rank = section.Find("rank");
  if (rank == nullptr) {
    if (!HasSection(values, "zerod.lora")) return absl::OkStatus();
    return Invalid("LoRA's other settings need a rank: give --lora-rank, or zerod.lora.rank");
  }
  lora.rank = rank->whole();
  if (lora.rank == 0) return absl::OkStatus();
  lora.alpha = section.Number("alpha", 2 * rank->number);
  lora.dropout = section.Number("dropout", 0);
  if (const JsonLeaf* targets = section.Find("target_modules")) {
    for (const JsonLeaf& name : targets->items) lora.target_modules.push_back(name.string);
  }
  return absl::OkStatus();
}

absl::Status ReadOwnSettings(FlatJson& values, TrainConfig& config) {
  ZEROD_RETURN_IF_ERROR(ReadLora(values, config.lora));
  Section own(values, "zerod");
  if (const JsonLeaf* memory = own.Find("worker_memory_gib")) {
    config.worker_memory_bytes = static_cast<int64_t>(memory->number * 0x1p30);
  }
  config.recompute = own.Flag("recompute", false);
  config.reproducible = own.Flag("reproducible", false);
  config.max_consecutive_skips = own.Whole("max_consecutive_skips", config.max_consecutive_skips);
  if (!config.reproducible && !own.Find("seed")) return absl::OkStatus();
  // By its digits, since a double does not hold every seed.
  const JsonLeaf& seed = own.Get("seed", JsonLeaf::Whole(kDefaultSeed));
  if (absl::SimpleAtoi(seed.text, &config.seed.emplace())) return absl::OkStatus();
  if (seed.number > 0x1p53) return Invalid(own.Describe("seed"), " must be digits, below 2^64");
  config.seed = seed.whole();
  return absl::OkStatus();
}

}  // namespace

std::string_view PrecisionName(Precision precision) {
  if (precision == Precision::kFp32) return "fp32";
  return precision == Precision::kBf16 ? "bf16" : "fp16";
}

std::optional<Precision> PrecisionFromName(std::string_view name) {
  for (const Precision precision : {Precision::kFp32, Precision::kBf16, Precision::kFp16}) {
    if (name == PrecisionName(precision)) return precision;
  }
  return std::nullopt;
}

absl::StatusOr<TrainConfig> InterpretConfig(FlatJson& values, int workers) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> no_effect, CheckConfigValues(values));
  std::vector<std::string_view> unresolved;
  for (const auto& [path, leaf] : values) {
    if (IsAuto(leaf)) unresolved.push_back(path);
  }
  if (!unresolved.empty()) {
    return Invalid("\"auto\" cannot be resolved for ", absl::StrJoin(unresolved, ", "),
                   ": give a value");
  }

  TrainConfig config;
  if (!no_effect.empty()) {
    config.warnings.push_back(absl::StrCat("these config keys have no effect in zerod: ",
                                           absl::StrJoin(no_effect, ", ")));
  }
  ZEROD_ASSIGN_OR_RETURN(config.batch, ReadBatchShape(values, workers));
  values[std::string(kBatchKey)] = JsonLeaf::Whole(config.batch.rows * config.batch.micro_batches);
  values[std::string(kMicroBatchKey)] = JsonLeaf::Whole(config.batch.rows);
  values.erase(std::string(kAccumulationKey));
  config.gradient_clipping =
      values.try_emplace("gradient_clipping", JsonLeaf::Number(1)).first->second.number;
  config.cpu_checkpointing =
      Section(values, "activation_checkpointing").Flag("cpu_checkpointing", false);
  ZEROD_RETURN_IF_ERROR(ReadOptimizer(values, config));
  ZEROD_RETURN_IF_ERROR(ReadSchedule(values, config));
  ZEROD_RETURN_IF_ERROR(ReadPrecision(values, config));
  ZEROD_RETURN_IF_ERROR(ReadOwnSettings(values, config));
  ReadZero(values, config);
  config.tensorboard = ReadTensorBoard(values);
  return config;
}

absl::StatusOr<TrainConfig> ParseConfig(std::string_view json, int workers) {
  ZEROD_ASSIGN_OR_RETURN(FlatJson values, ReadConfigValues(json));
  return InterpretConfig(values, workers);
}

}  // namespace zerod
