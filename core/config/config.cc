#include "core/config/config.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/config/config_keys.h"
#include "core/config/config_section.h"
#include "core/config/config_values.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

absl::Status ReadLossScale(ConfigSection& fp16, LossScaleConfig& scale) {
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
      return InvalidConfig(fp16.Describe(name), " must be above 0 for a dynamic loss scale");
    }
  }
  if (scale.minimum > scale.initial) {
    return InvalidConfig(fp16.Describe("min_loss_scale"), " is above the first scale, which ",
                         fp16.Describe("initial_scale_power"), " makes ", scale.initial);
  }
  return absl::OkStatus();
}

absl::Status ReadPrecision(FlatJson& values, TrainConfig& config) {
  ConfigSection fp8(values, "fp8");
  config.fp8.enabled = fp8.Flag("enabled", false);
  config.fp8.history = static_cast<int>(fp8.Whole("amax_history_len", config.fp8.history));
  config.fp8.use_latest = fp8.Choice("amax_compute_algo", "max") == "most_recent";

  ConfigSection fp16(values, "fp16");
  ConfigSection bf16(values, "bf16");
  if (bf16.Flag("enabled", false)) {
    config.precision = Precision::kBf16;
    config.check_overflow = bf16.Flag("check_grad_overflow", true);
  }
  if (!fp16.Flag("enabled", false)) return absl::OkStatus();
  if (config.precision == Precision::kBf16) {
    return InvalidConfig(fp16.Describe("enabled"), " and ", bf16.Describe("enabled"),
                         ": choose one");
  }
  config.precision = Precision::kFp16;
  return ReadLossScale(fp16, config.loss_scale);
}

void ReadZero(FlatJson& values, int workers, TrainConfig& config) {
  ConfigSection section(values, "zero_optimization");
  ZeroConfig& zero = config.zero;
  zero.stage = static_cast<int>(section.Whole("stage", 0));
  const auto offloads = [&](std::string_view what, int first_stage, std::string& path) {
    const std::string name = absl::StrCat(what, ".device");
    const std::string device = section.Choice(name, "none");
    if (device == "none") return false;
    if (zero.stage < first_stage) {
      // These ask for all that the stage has.
      const std::string_view origin = section.Find(name)->origin;
      if (zero.stage > 0 && (origin == "--offload" || origin == "--nvme-path")) return false;
      config.warnings.push_back(
          absl::StrCat(section.Describe(name), " has no effect below stage ", first_stage));
      return false;
    }
    if (device != "nvme") return true;
    if (const JsonLeaf* folder = section.Find(absl::StrCat(what, ".nvme_path")))
      path = folder->string;
    if (path.empty()) {
      config.warnings.push_back(absl::StrCat(section.Describe(name),
                                             R"( is taken as "cpu", since there is no nvme_path)"));
    }
    return true;
  };
  zero.offload_optimizer = offloads("offload_optimizer", 1, zero.optimizer_path);
  zero.offload_param = offloads("offload_param", 3, zero.param_path);
  zero.prefetch = section.Whole("stage3_prefetch_bucket_size", 50'000'000) > 0;
  zero.persistence_threshold =
      section.Whole("stage3_param_persistence_threshold", zero.persistence_threshold);
  const JsonLeaf* shard_size = section.Find("mics_shard_size");
  if (shard_size == nullptr || shard_size->whole() <= 0 || shard_size->whole() >= workers) return;
  // Not an error, since a job goes on with the workers that it has left.
  if (workers % shard_size->whole() == 0) {
    zero.shard_size = static_cast<int>(shard_size->whole());
  } else {
    config.warnings.push_back(absl::StrCat(section.Describe("mics_shard_size"), " does not divide ",
                                           workers, " workers, so they are all one shard group"));
  }
}

// It stores no default, since where the events go is no part of a job.
TensorBoardConfig ReadTensorBoard(FlatJson& values) {
  const ConfigSection section(values, "tensorboard");
  TensorBoardConfig board;
  if (const JsonLeaf* enabled = section.Find("enabled")) board.enabled = enabled->is_true();
  if (const JsonLeaf* path = section.Find("output_path")) board.output_path = path->string;
  if (const JsonLeaf* name = section.Find("job_name")) board.job_name = name->string;
  return board;
}

absl::Status ReadLora(FlatJson& values, LoraConfig& lora) {
  ConfigSection section(values, "zerod.lora");
  const JsonLeaf* rank = section.Find("rank");
  if (rank == nullptr) {
    if (!HasSection(values, "zerod.lora")) return absl::OkStatus();
    return InvalidConfig("LoRA's other settings need a rank: give --lora-rank, or zerod.lora.rank");
  }
  lora.rank = rank->whole();
  if (lora.rank == 0) return absl::OkStatus();
  lora.alpha = section.Number("alpha", 2 * rank->number);
  lora.dropout = section.Number("dropout", 0);
  if (const JsonLeaf* targets = section.Find("target_modules")) {
    for (const JsonLeaf& name : targets->items) lora.target_modules.push_back(name.string);
  }
  if (const JsonLeaf* modules = section.Find("modules_to_save")) {
    for (const JsonLeaf& name : modules->items) lora.modules_to_save.push_back(name.string);
  }
  return absl::OkStatus();
}

absl::Status ReadOwnSettings(FlatJson& values, TrainConfig& config) {
  ZEROD_RETURN_IF_ERROR(ReadLora(values, config.lora));
  ConfigSection own(values, "zerod");
  if (const JsonLeaf* memory = own.Find("worker_memory_gib")) {
    config.worker_memory_bytes = static_cast<int64_t>(memory->number * 0x1p30);
  }
  if (const JsonLeaf* format = own.Find("quantize")) config.quantize = format->string == "nf4";
  config.recompute = own.Flag("recompute", false);
  config.reproducible = own.Flag("reproducible", false);
  config.max_consecutive_skips = own.Whole("max_consecutive_skips", config.max_consecutive_skips);
  if (!config.reproducible && !own.Find("seed")) return absl::OkStatus();
  // By its digits, since a double does not hold every seed.
  const JsonLeaf& seed = own.Get("seed", JsonLeaf::Whole(kDefaultSeed));
  if (absl::SimpleAtoi(seed.text, &config.seed.emplace())) return absl::OkStatus();
  if (seed.number > 0x1p53)
    return InvalidConfig(own.Describe("seed"), " must be digits, below 2^64");
  config.seed = seed.whole();
  return absl::OkStatus();
}

// An "auto" that nothing reads needs no value, and is removed.
absl::Status RequireResolved(FlatJson& values) {
  std::erase_if(values, [](const auto& entry) {
    return IsAuto(entry.second) && FindKey(entry.first)->fate != ConfigKey::Fate::kHonoured;
  });
  std::vector<std::string_view> unresolved;
  for (const auto& [path, leaf] : values) {
    if (IsAuto(leaf)) unresolved.push_back(path);
  }
  if (unresolved.empty()) return absl::OkStatus();
  return InvalidConfig(R"("auto" cannot be resolved for )", absl::StrJoin(unresolved, ", "),
                       ": give a value, as in --set ", unresolved.front(), "=VALUE");
}

void WarnOfModelParallelism(const FlatJson& values, TrainConfig& config) {
  for (const std::string_view path : kModelParallelKeys) {
    const JsonLeaf* size = FindLeaf(values, path);
    if (size == nullptr || size->whole() < 2) continue;
    config.warnings.push_back(
        absl::StrCat(DescribeValue(path, *size),
                     " only makes that many workers count as one in the batch keys: ",
                     "zerod shares the work by rows, and the weights by stage 3"));
  }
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
  TrainConfig config;
  ZEROD_ASSIGN_OR_RETURN(config.warnings, CheckConfigValues(values));
  ZEROD_RETURN_IF_ERROR(RequireResolved(values));
  WarnOfModelParallelism(values, config);
  ZEROD_ASSIGN_OR_RETURN(config.batch, ReadBatchShape(values, workers));
  values[std::string(kBatchKey)] = JsonLeaf::Whole(config.batch.rows * config.batch.micro_batches);
  values[std::string(kMicroBatchKey)] = JsonLeaf::Whole(config.batch.rows);
  values.erase(std::string(kAccumulationKey));
  config.gradient_clipping =
      values.try_emplace("gradient_clipping", JsonLeaf::Number(1)).first->second.number;
  config.cpu_checkpointing =
      ConfigSection(values, "activation_checkpointing").Flag("cpu_checkpointing", false);
  ZEROD_RETURN_IF_ERROR(ReadOptimizer(values, config));
  ZEROD_RETURN_IF_ERROR(ReadSchedule(values, config));
  ZEROD_RETURN_IF_ERROR(ReadPrecision(values, config));
  ZEROD_RETURN_IF_ERROR(ReadOwnSettings(values, config));
  ReadZero(values, workers, config);
  config.tensorboard = ReadTensorBoard(values);
  for (const std::string_view key : {"wandb.enabled", "mlflow.enabled"}) {
    const JsonLeaf* enabled = FindLeaf(values, key);
    config.has_trackers |= enabled != nullptr && enabled->is_true();
  }
  return config;
}

absl::StatusOr<TrainConfig> ParseConfig(std::string_view json, int workers) {
  ZEROD_ASSIGN_OR_RETURN(FlatJson values, ReadConfigValues(json));
  return InterpretConfig(values, workers);
}

}  // namespace zerod
