#include "job/plan/config_overrides.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/config/config_names.h"
#include "core/config/config_values.h"
#include "core/config/relaxed_json.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

constexpr std::string_view kSet = "--set";
constexpr std::pair<std::string_view, std::string_view> kOffloadKeys[] = {
    {"zero_optimization.offload_optimizer.device", "zero_optimization.offload_optimizer.nvme_path"},
    {"zero_optimization.offload_param.device", "zero_optimization.offload_param.nvme_path"}};

struct FlagValue {
  std::string_view flag;
  std::string_view path;
  JsonLeaf leaf;
};

void Clear(FlatJson& values, std::string_view path) {
  std::erase_if(values, [&](const auto& entry) {
    return entry.first == path || IsUnder(entry.first, path) || IsUnder(path, entry.first);
  });
}

void Put(FlatJson& values, std::string_view path, JsonLeaf leaf, std::string_view origin) {
  Clear(values, path);
  leaf.origin = origin;
  values.emplace(path, std::move(leaf));
}

absl::Status ApplySet(std::string_view assignment, FlatJson& values) {
  const size_t equals = assignment.find('=');
  if (equals == 0 || equals == std::string_view::npos) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--set ", assignment, " must be KEY=VALUE, such as zero_optimization.stage=3"));
  }
  const std::string_view key = assignment.substr(0, equals);
  const std::string_view text = assignment.substr(equals + 1);
  const bool nested = text.starts_with('{') || text.starts_with('[');
  absl::StatusOr<FlatJson> leaves = FlattenJson(nested ? StrictJson(text) : std::string(text), key);
  if (!leaves.ok() && !nested) leaves = FlattenJson(JsonLeaf::String(text).text, key);
  if (!leaves.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the value of --set ", key, " ", leaves.status().message()));
  }
  ZEROD_ASSIGN_OR_RETURN(FlatJson renamed, RenameOldKeys(*leaves));
  Clear(values, key);
  for (auto& [path, leaf] : renamed) Put(values, path, std::move(leaf), kSet);
  return absl::OkStatus();
}

std::vector<FlagValue> OverridesFromFlags(const ConfigFlags& flags, const FlatJson& values) {
  std::vector<FlagValue> list;
  if (flags.lr) {
    list.push_back({"--lr", kLrKey, JsonLeaf::Number(*flags.lr)});
    if (const std::optional<std::string_view> overruling = SchedulersLrKey(values)) {
      list.push_back({"--lr", *overruling, JsonLeaf::Number(*flags.lr)});
    }
  }
  if (flags.weight_decay) {
    list.push_back(
        {"--weight-decay", "optimizer.params.weight_decay", JsonLeaf::Number(*flags.weight_decay)});
  }
  if (flags.warmup_steps) {
    list.push_back({"--warmup-steps", kWarmupKey, JsonLeaf::Whole(*flags.warmup_steps)});
  }
  if (flags.warmup_ratio) {  // It is filled in once the steps are known.
    list.push_back({"--warmup-ratio", kWarmupKey, JsonLeaf::String("auto")});
  }
  if (flags.schedule) {
    list.push_back({"--schedule", "scheduler.type", JsonLeaf::String(*flags.schedule)});
  }
  if (flags.nvme_path) {
    for (const auto& [device, folder] : kOffloadKeys) {
      list.push_back({"--nvme-path", device, JsonLeaf::String("nvme")});
      list.push_back({"--nvme-path", folder, JsonLeaf::String(*flags.nvme_path)});
    }
  } else if (flags.offload) {
    for (const auto& [device, folder] : kOffloadKeys) {
      list.push_back({"--offload", device, JsonLeaf::String("cpu")});
    }
  }
  if (flags.quantize)
    list.push_back({"--quantize", kQuantizeKey, JsonLeaf::String(*flags.quantize)});
  if (flags.seed) {
    JsonLeaf seed = JsonLeaf::Number(static_cast<double>(*flags.seed));
    seed.text = absl::StrCat(*flags.seed);
    list.push_back({"--seed", "zerod.seed", seed});
  }
  if (flags.stage) {
    list.push_back({"--stage", kStageKey, JsonLeaf::Whole(*flags.stage)});
  }
  if (const auto precision = flags.precision) {
    list.push_back({"--precision", "fp16.enabled", JsonLeaf::Bool(precision == Precision::kFp16)});
    list.push_back({"--precision", "bf16.enabled", JsonLeaf::Bool(precision == Precision::kBf16)});
  }
  if (flags.batch_size) {
    list.push_back({"--batch-size", kBatchKey, JsonLeaf::Whole(*flags.batch_size)});
  }
  if (flags.micro_batch_size) {
    list.push_back(
        {"--micro-batch-size", kMicroBatchKey, JsonLeaf::Whole(*flags.micro_batch_size)});
  }
  if (flags.worker_memory_gib) {
    list.push_back(
        {"--worker-memory", "zerod.worker_memory_gib", JsonLeaf::Number(*flags.worker_memory_gib)});
  }
  if (flags.lora_rank) {
    list.push_back({"--lora-rank", "zerod.lora.rank", JsonLeaf::Whole(*flags.lora_rank)});
  }
  if (flags.lora_alpha) {
    list.push_back({"--lora-alpha", "zerod.lora.alpha", JsonLeaf::Number(*flags.lora_alpha)});
  }
  if (flags.lora_dropout) {
    list.push_back({"--lora-dropout", "zerod.lora.dropout", JsonLeaf::Number(*flags.lora_dropout)});
  }
  if (flags.lora_targets) {
    list.push_back(
        {"--lora-targets", "zerod.lora.target_modules", JsonLeaf::String(*flags.lora_targets)});
  }
  if (flags.lora_modules_to_save) {
    list.push_back({"--lora-modules-to-save", "zerod.lora.modules_to_save",
                    JsonLeaf::String(*flags.lora_modules_to_save)});
  }
  if (flags.reproducible) {
    list.push_back({"--reproducible", "zerod.reproducible", JsonLeaf::Bool(true)});
  }
  if (flags.recompute) list.push_back({"--recompute", "zerod.recompute", JsonLeaf::Bool(true)});
  return list;
}

}  // namespace

absl::Status ApplyOverrides(std::span<const std::string> overrides, const ConfigFlags& flags,
                            FlatJson& values) {
  std::erase_if(values, [&flags](const auto& entry) {
    const std::string& path = entry.first;
    return flags.schedule && IsUnder(path, "scheduler") && path != kWarmupKey && path != kTotalKey;
  });
  for (const std::string& assignment : overrides) {
    ZEROD_RETURN_IF_ERROR(ApplySet(assignment, values));
  }
  for (const auto& [flag, path, leaf] : OverridesFromFlags(flags, values)) {
    const JsonLeaf* old = FindLeaf(values, path);
    if (old != nullptr && old->origin == kSet && !IsAuto(*old) && !old->SameValue(leaf)) {
      return absl::InvalidArgumentError(
          absl::StrCat(flag, " contradicts ", DescribeValue(path, *old), ": give one of them"));
    }
    Put(values, path, leaf, flag);
  }
  return absl::OkStatus();
}

}  // namespace zerod
