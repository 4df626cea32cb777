#include "job/plan/resolve_config.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/config/config_values.h"
#include "core/shard_layout.h"
#include "core/status_macros.h"
#include "core/step_rule.h"
#include "job/plan/config_overrides.h"
#include "job/plan/memory_fit.h"
#include "models/spec/lora_layout.h"

namespace zerod {
namespace {

constexpr int kDefaultStage = 2;
constexpr int64_t kDefaultBatch = 8;
constexpr double kFineTuningLr = 5e-5;
constexpr double kLoraLr = 2e-4;
constexpr double kFromScratchLr = 6e-4;
constexpr int64_t kStepsPerWarmupStep = 20;
constexpr int64_t kShortestWarmup = 2;  // DeepSpeed's schedules allow no less.
// The state's size depends on the stage and the workers, which the default micro-batch may not. So
// activations get a fixed part of the memory, small enough for several workers to share a machine.
constexpr int64_t kMemoryPerActivationByte = 8;
// With the largest batch, a position in the stream of rows still fits in 64 bits.
constexpr int64_t kMaxSteps = 100'000'000'000;

constexpr std::string_view kPeakLrKey = "scheduler.params.warmup_max_lr";

bool HasAuto(const FlatJson& values, std::string_view path) {
  const JsonLeaf* leaf = FindLeaf(values, path);
  return leaf != nullptr && IsAuto(*leaf);
}

// Null if the value is missing or "auto".
const JsonLeaf* FindGiven(const FlatJson& values, std::string_view path) {
  return HasAuto(values, path) ? nullptr : FindLeaf(values, path);
}

void FillMissing(FlatJson& values, std::string_view path, const JsonLeaf& leaf) {
  values.try_emplace(std::string(path), leaf);
}

void FillAuto(FlatJson& values, std::string_view path, JsonLeaf leaf) {
  if (HasAuto(values, path)) values.find(path)->second = std::move(leaf);
}

absl::Status CheckRequest(const ConfigRequest& request) {
  if (request.steps && request.epochs) {
    return absl::InvalidArgumentError("give --steps or --epochs, not both");
  }
  if (request.dataset_rows < 1) return absl::InvalidArgumentError("--data has no rows");
  if (const std::optional<double> ratio = request.flags.warmup_ratio;
      ratio && (*ratio < 0 || *ratio > 1)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--warmup-ratio must be from 0 to 1, not ", *ratio));
  }
  if (request.steps) {
    if (*request.steps >= 1 && *request.steps <= kMaxSteps) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("--steps must be from 1 to ", kMaxSteps, ", not ", *request.steps));
  }
  const double epochs = request.epochs.value_or(1);
  const int64_t most = std::max<int64_t>(1, kMaxSteps / request.dataset_rows);
  if (epochs > 0 && epochs <= static_cast<double>(most)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--epochs must be above 0 and at most ", most, ", not ", epochs));
}

void FillFromAdapter(const LoraConfig& adapter, FlatJson& values) {
  FillMissing(values, "zerod.lora.rank", JsonLeaf::Whole(adapter.rank));
  FillMissing(values, "zerod.lora.alpha", JsonLeaf::Number(adapter.alpha));
  FillMissing(values, "zerod.lora.dropout", JsonLeaf::Number(adapter.dropout));
  for (const auto& [path, names] :
       {std::pair("zerod.lora.target_modules", adapter.target_modules),
        std::pair("zerod.lora.modules_to_save", adapter.modules_to_save)}) {
    if (!names.empty()) FillMissing(values, path, JsonLeaf::String(absl::StrJoin(names, ",")));
  }
}

absl::Status CheckIsAdapters(const LoraConfig& lora, const LoraConfig& adapter,
                             const ModelSpec& model) {
  const auto trained = [&model](const LoraConfig& config) {
    std::set<std::string> names;
    for (const ParameterSpec& parameter :
         ListAdapterParameters(model, config).value_or(std::vector<ParameterSpec>())) {
      names.insert(parameter.name);
    }
    return names;
  };
  if (lora.rank == adapter.rank && lora.alpha == adapter.alpha &&
      trained(lora) == trained(adapter)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the LoRA settings are not the adapter's, which has rank ", adapter.rank,
                   ", alpha ", adapter.alpha, " and the targets ",
                   absl::StrJoin(adapter.target_modules, ","), ". Leave them out"));
}

// Whether there is a --set scheduler=null. A key that is then set below it leaves no trace of that.
bool RemovesScheduler(const ConfigRequest& request) {
  return std::ranges::any_of(request.overrides, [](const std::string& assignment) {
    FlatJson alone;
    return ApplyOverrides({&assignment, 1}, {}, alone).ok() && alone.contains("scheduler");
  });
}

// What stands in for a missing --config, under the overrides.
void AddOwnDefaults(const ConfigFlags& flags, FlatJson& values, bool with_scheduler) {
  const JsonLeaf automatic = JsonLeaf::String("auto");
  FillMissing(values, kStageKey, JsonLeaf::Whole(kDefaultStage));
  for (const std::string_view path : {"fp16.enabled", "bf16.enabled"}) {
    FillMissing(values, path, automatic);
  }
  FillMissing(values, kLrKey, automatic);
  if (!with_scheduler) return;
  FillMissing(values, "scheduler.type",
              JsonLeaf::String(flags.warmup_ratio ? "linear" : "WarmupDecayLR"));
  const std::string& type = FindLeaf(values, "scheduler.type")->string;
  if (!type.starts_with("Warmup")) return;
  FillMissing(values, "scheduler.params.warmup_type", JsonLeaf::String("linear"));
  FillMissing(values, kWarmupKey, automatic);
  if (type != "WarmupCosineLR") FillMissing(values, kPeakLrKey, automatic);
}

// What a job needs, and a config may leave to the program that uses it.
void FillGaps(const ConfigFlags& flags, FlatJson& values) {
  if (!values.contains("optimizer.type")) {
    FillMissing(values, "optimizer.type", JsonLeaf::String("AdamW"));
    FillMissing(values, kLrKey, JsonLeaf::String("auto"));
  }
  if (flags.warmup_ratio) FillMissing(values, "scheduler.type", JsonLeaf::String("constant"));
  if (flags.schedule && flags.schedule != "constant")
    FillMissing(values, kWarmupKey, JsonLeaf::String("auto"));
  const JsonLeaf* warmup =
      values.contains("scheduler.type") ? nullptr : FindLeaf(values, kWarmupKey);
  if (warmup != nullptr && !IsAuto(*warmup) && warmup->number == 0) {
    values.erase(std::string(kWarmupKey));
  } else if (warmup != nullptr) {
    FillMissing(values, "scheduler.type", JsonLeaf::String("WarmupLR"));
    FillMissing(values, "scheduler.params.warmup_type", JsonLeaf::String("linear"));
  }
  const JsonLeaf* type = FindLeaf(values, "scheduler.type");
  constexpr std::string_view kFalling[] = {"WarmupDecayLR", "WarmupCosineLR", "linear", "cosine",
                                           "wsd"};
  if (type != nullptr && std::ranges::count(kFalling, type->string) > 0) {
    FillMissing(values, kTotalKey, JsonLeaf::String("auto"));
  }
  FillMissing(values, "zerod.seed", JsonLeaf::Whole(kDefaultSeed));
}

Precision ResolvePrecision(const ConfigRequest& request, FlatJson& values) {
  const auto enabled = [&](std::string_view path) {
    const JsonLeaf* leaf = FindLeaf(values, path);
    return leaf != nullptr && leaf->is_true();
  };
  const bool chosen = enabled("fp16.enabled") || enabled("bf16.enabled");
  const Precision wanted = chosen ? Precision::kFp32 : request.fastest_precision;
  FillAuto(values, "fp16.enabled", JsonLeaf::Bool(wanted == Precision::kFp16));
  FillAuto(values, "bf16.enabled", JsonLeaf::Bool(wanted == Precision::kBf16));
  if (enabled("fp16.enabled")) return Precision::kFp16;
  return enabled("bf16.enabled") ? Precision::kBf16 : Precision::kFp32;
}

void ResolveOptimizer(const ConfigRequest& request, FlatJson& values) {
  double lr = request.from_scratch ? kFromScratchLr : kFineTuningLr;
  const JsonLeaf* lora_rank = FindLeaf(values, "zerod.lora.rank");
  if (lora_rank != nullptr && lora_rank->number > 0) lr = kLoraLr;
  const std::string_view peak = SchedulersLrKey(values).value_or(kPeakLrKey);
  for (const std::string_view path : {peak, kLrKey}) {
    if (const JsonLeaf* given = FindGiven(values, path)) lr = given->number;
  }
  const OptimizerConfig defaults;
  for (const std::string_view path : {kLrKey, kPeakLrKey, peak}) {
    FillAuto(values, path, JsonLeaf::Number(lr));
  }
  FillAuto(values, "scheduler.params.warmup_min_lr", JsonLeaf::Number(0));
  FillAuto(values, "optimizer.params.betas", JsonLeaf::Pair(defaults.beta1, defaults.beta2));
  FillAuto(values, "optimizer.params.eps", JsonLeaf::Number(defaults.eps));
  FillAuto(values, "optimizer.params.weight_decay", JsonLeaf::Number(0));
  FillAuto(values, "gradient_clipping", JsonLeaf::Number(1));
}

void ResolveBuckets(int64_t hidden, FlatJson& values) {
  FillAuto(values, "zero_optimization.reduce_bucket_size", JsonLeaf::Whole(hidden * hidden));
  FillAuto(values, "zero_optimization.stage3_prefetch_bucket_size",
           JsonLeaf::Whole(hidden * hidden * 9 / 10));
  FillAuto(values, "zero_optimization.stage3_param_persistence_threshold",
           JsonLeaf::Whole(10 * hidden));
}

int BatchWorkers(const ConfigRequest& request) {
  return request.batch_workers.value_or(request.workers);
}

bool IsReproducible(const FlatJson& values) {
  const JsonLeaf* flag = FindLeaf(values, "zerod.reproducible");
  return flag != nullptr && flag->is_true();
}

// The largest that fits, divides `batch`, and leaves work for each of `workers`. It ignores
// --recompute, which must not change the result.
int64_t DefaultMicroBatch(const ConfigRequest& request, const FlatJson& values, Precision precision,
                          int64_t batch, int workers) {
  const JsonLeaf* stated = FindLeaf(values, "zerod.worker_memory_gib");
  const int64_t memory = stated != nullptr ? static_cast<int64_t>(stated->number * 0x1p30)
                                           : request.device_memory_bytes;
  const int64_t row_bytes = EstimateRowActivations(request.model, precision, request.longest_row,
                                                   request.gpu_host.has_value());
  int64_t limit = batch / workers;
  if (memory > 0 && row_bytes > 0) {
    limit = std::min(limit, memory / kMemoryPerActivationByte / row_bytes);
  }
  return LargestDivisor(batch, limit);
}

// As in the Trainer, an "auto" batch gives each worker the same number of micro-batches.
int64_t AutoBatch(const ConfigRequest& request, const FlatJson& values, int64_t rows) {
  if (const auto& before = request.earlier_batch) return before->rows * before->micro_batches;
  if (IsReproducible(values)) return kDefaultBatch;
  const int64_t micro_step_rows = rows * DataParallelSize(values, BatchWorkers(request));
  return DivideUp(kDefaultBatch, micro_step_rows) * micro_step_rows;
}

// Adds batch keys only where the given ones leave a choice that is not DeepSpeed's to make.
void ResolveBatch(const ConfigRequest& request, Precision precision, FlatJson& values) {
  const bool own_config = !request.config_text;
  const bool auto_micro_batch = HasAuto(values, kMicroBatchKey);
  for (const std::string_view path : {kBatchKey, kMicroBatchKey, kAccumulationKey}) {
    if (HasAuto(values, path)) values.erase(std::string(path));
  }
  const JsonLeaf* batch = FindLeaf(values, kBatchKey);
  const bool accumulates = values.contains(kAccumulationKey);
  if (const JsonLeaf* micro = FindLeaf(values, kMicroBatchKey)) {
    if (!own_config || accumulates) return;
    const int64_t rows = micro->whole();
    FillMissing(values, kBatchKey, JsonLeaf::Whole(DivideUp(kDefaultBatch, rows) * rows));
    return;
  }
  if (batch != nullptr && accumulates) return;

  int64_t total = batch != nullptr ? batch->whole() : kDefaultBatch;
  // A batch that grows with the workers has work for them all. Reproducible bits must not depend on
  // their number.
  const bool grows = batch == nullptr && (accumulates || auto_micro_batch);
  const int workers = grows || IsReproducible(values) ? 2 : std::max(2, BatchWorkers(request));
  int64_t rows = DefaultMicroBatch(request, values, precision, total, workers);
  if (batch == nullptr && !accumulates) {
    if (auto_micro_batch) total = AutoBatch(request, values, rows);
    FillMissing(values, kBatchKey, JsonLeaf::Whole(total));
  }
  if (request.earlier_batch && (accumulates || total % request.earlier_batch->rows == 0)) {
    rows = request.earlier_batch->rows;
  } else if (batch != nullptr && !own_config && !auto_micro_batch) {
    return;
  }
  FillMissing(values, kMicroBatchKey,
              JsonLeaf::Whole(LargestDivisor(accumulates ? rows : total, rows)));
}

void FitSchedule(const ConfigRequest& request, int64_t steps, FlatJson& values) {
  FillAuto(values, kTotalKey, JsonLeaf::Whole(steps));
  const JsonLeaf* total = FindLeaf(values, kTotalKey);
  const int64_t length = total != nullptr ? total->whole() : steps;
  if (const std::optional<double> ratio =
          request.flags.warmup_ratio) {  // Rounded as by the Trainer.
    FillAuto(values, kWarmupKey,
             JsonLeaf::Whole(std::llround(std::ceil(*ratio * static_cast<double>(length)))));
  }
  FillAuto(values, kWarmupKey,
           JsonLeaf::Whole(std::max(kShortestWarmup, length / kStepsPerWarmupStep)));
  const JsonLeaf* peak = FindLeaf(values, kPeakLrKey);
  if (request.config_text || peak == nullptr) return;
  // Both ends of the schedule. From 0, the first two steps would change nothing.
  FillMissing(values, "scheduler.params.warmup_min_lr", JsonLeaf::Number(peak->number / 10));
}

void WarnOfTheRun(const ConfigRequest& request, ResolvedConfig& resolved) {
  const TrainConfig& config = resolved.config;
  const ScheduleConfig& schedule = config.schedule;
  if (config.batch.micro_batches < request.workers) {
    resolved.warnings.push_back(absl::StrCat(
        "a step has ", config.batch.micro_batches, " micro-batch(es) for ", request.workers,
        " workers, so some compute nothing: raise --batch-size, or lower --micro-batch-size"));
  }
  if (schedule.kind != ScheduleConfig::Kind::kOneCycle && schedule.total_steps > 0 &&
      schedule.total_steps < resolved.steps) {
    resolved.warnings.push_back(absl::StrCat(kTotalKey, " = ", schedule.total_steps,
                                             " ends the schedule before the run's ", resolved.steps,
                                             " steps: the rest are at its lowest learning rate"));
  }
  using enum ScheduleConfig::Kind;
  const bool warms_up =
      schedule.kind != kConstant && schedule.kind != kOneCycle && schedule.kind != kRangeTest;
  if (warms_up && schedule.warmup_steps > kShortestWarmup &&
      schedule.warmup_steps >= resolved.steps) {
    resolved.warnings.push_back(absl::StrCat(
        kWarmupKey, " = ", schedule.warmup_steps, " covers all of the run's ", resolved.steps,
        " step(s), so the learning rate never reaches its peak: lower --warmup-steps"));
  }
  if (request.from_scratch && config.lora.rank > 0) {
    resolved.warnings.emplace_back(
        "--from-scratch with LoRA trains only adapters, on random weights that stay frozen. "
        "The adapter fits no other model: use the merged one");
  }
  if (ScheduledBetas(schedule, resolved.steps - 1).value_or(Betas()).beta1 >= 1) {
    resolved.warnings.emplace_back(
        "scheduler.params.decay_mom_rate takes beta1 to 1 before the run ends, and the training "
        "will diverge there: lower it");
  }
}

}  // namespace

absl::StatusOr<ResolvedConfig> ResolveConfig(const ConfigRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckRequest(request));
  ZEROD_ASSIGN_OR_RETURN(FlatJson values, ReadConfigValues(request.config_text.value_or("{}")));
  ZEROD_RETURN_IF_ERROR(ApplyOverrides(request.overrides, request.flags, values));
  if (request.adapter) FillFromAdapter(*request.adapter, values);
  ResolvedConfig resolved;
  ZEROD_ASSIGN_OR_RETURN(resolved.warnings, CheckConfigValues(values));

  // The bits depend on the micro-batch, and must not depend on each worker's share of the memory.
  const OpenChoices open{.stage = !values.contains(kStageKey),
                         .micro_batch = FindGiven(values, kMicroBatchKey) == nullptr &&
                                        FindGiven(values, kAccumulationKey) == nullptr &&
                                        !IsReproducible(values) && !request.earlier_batch};
  const bool has_optimizer = values.contains("optimizer.type");
  if (!request.config_text) {
    AddOwnDefaults(request.flags, values,
                   values.contains("scheduler.type") || !RemovesScheduler(request));
  }
  FillGaps(request.flags, values);
  const JsonLeaf* lora_rank = FindLeaf(values, "zerod.lora.rank");
  const bool has_frozen_base = lora_rank != nullptr && lora_rank->number > 0;
  if (request.model.stored_in_nf4 && has_frozen_base)
    FillMissing(values, kQuantizeKey, JsonLeaf::String("nf4"));
  ResolveOptimizer(request, values);
  ResolveBuckets(request.model.hidden, values);
  ResolveBatch(request, ResolvePrecision(request, values), values);
  const bool shape_follows_workers =
      !values.contains(kBatchKey) || !values.contains(kMicroBatchKey);

  ZEROD_ASSIGN_OR_RETURN(const BatchShape shape, ReadBatchShape(values, BatchWorkers(request)));
  if (request.steps) {
    resolved.steps = *request.steps;
  } else {
    resolved.row_limit = std::max<int64_t>(
        1, std::llround(request.epochs.value_or(1) * static_cast<double>(request.dataset_rows)));
    resolved.steps = DivideUp(*resolved.row_limit, shape.rows * shape.micro_batches);
  }
  FitSchedule(request, resolved.steps, values);
  ZEROD_RETURN_IF_ERROR(FitInMemory(request, open, values, resolved.warnings));

  ZEROD_ASSIGN_OR_RETURN(resolved.config, InterpretConfig(values, BatchWorkers(request)));
  if (resolved.config.quantize && !has_frozen_base && !request.only_evaluates) {
    return absl::InvalidArgumentError(absl::StrCat(
        DescribeValue(kQuantizeKey, *FindLeaf(values, kQuantizeKey)),
        " is for a frozen base, since 4-bit weights cannot be trained: add --lora-rank"));
  }
  if (request.adapter)
    ZEROD_RETURN_IF_ERROR(CheckIsAdapters(resolved.config.lora, *request.adapter, request.model));
  resolved.config_json = WriteJson(values);
  // Overrides, defaults and the dots in keys can take it past a limit that each part was within.
  ZEROD_RETURN_IF_ERROR(ReadConfigValues(resolved.config_json).status());
  for (const std::string& warning : resolved.config.warnings) {
    if (std::ranges::count(resolved.warnings, warning) == 0) resolved.warnings.push_back(warning);
  }
  if (request.config_text && !has_optimizer) {
    resolved.warnings.push_back(
        absl::StrCat("the config names no optimizer: using AdamW with learning rate ",
                     resolved.config.schedule.max_lr));
  }
  if (resolved.config.reproducible && shape_follows_workers) {
    resolved.warnings.push_back(absl::StrCat(
        "the batch's shape follows the number of workers, and so will the result: give ", kBatchKey,
        " and ", kMicroBatchKey, " to fix it"));
  }
  WarnOfTheRun(request, resolved);
  return resolved;
}

}  // namespace zerod
