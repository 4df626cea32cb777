#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/config/config.h"
#include "core/config/config_keys.h"
#include "core/config/flat_json.h"
#include "core/status_macros.h"
#include "core/step_rule.h"
#include "job/plan/memory_estimate.h"
#include "job/plan/plan_report.h"
#include "job/plan/resolve_config.h"
#include "models/spec/model_spec.h"
#include "tests/fuzz/targets.h"
#include "tests/support/model_fixture.h"

namespace zerod::fuzz {
namespace {

// A config, and then a line for each --set.
std::vector<std::string> ConfigSeeds() {
  std::vector<std::string> seeds = {
      SourceFile("tests/fixtures/core/config-0.1.json"),
      std::string("\xff\xfe{\0}\0", 6),
      R"({train_batch_size: "auto", 'bfloat16': {enabled: True,} /* a */ # b
          zero_optimization: {stage: 3, cpu_offload: true, prefetch_bucket_size: 5e8} // c
          "wandb": {"a": [1, {"b": None}]}, "gradient_cliping": 1, "_note": "\u00e9"})",
      R"({"fp16": {"enabled": 1, "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 2},
          "optimizer": {"type": "SGD", "params": {"lr": "1e-3", "momentum": 0.9}},
          "scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0.1, "cycle_max_lr": 1,
            "cycle_first_step_size": 3, "decay_step_size": 2, "cycle_first_stair_count": 2}}})",
      R"({"gradient_accumulation_steps": 2, "train_micro_batch_size_per_gpu": 4,
          "optimizer": {"type": "Adam", "params": {"betas": [0.9, 0.95], "lr": "auto"}},
          "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 10}}})",
      absl::StrCat(kNextPart,
                   "zerod.lora={rank: 4, target_modules: ['q_proj', '.*[0-9]{1,2}.mlp.*']}\n",
                   "scheduler.type=LRRangeTest\nzerod.worker_memory_gib=0.25\nzerod.seed=7")};
  // So that the fuzzer has each key's name to splice in.
  for (const ConfigKey& key : ConfigKeys()) {
    if (key.fate != ConfigKey::Fate::kHonoured) continue;
    seeds.push_back(absl::StrCat("{\"", key.path, "\": null}"));
  }
  return seeds;
}

absl::Status RunConfig(std::string_view input) {
  static const ModelSpec model = ModelFixture::Llama().Spec();
  const std::string_view text = Part(input, 0);
  Verdict(ParseConfig(text, 3).status()).IgnoreError();

  ConfigRequest request{.overrides = absl::StrSplit(Part(input, 1), '\n', absl::SkipEmpty()),
                        .workers = 2,
                        .model = model,
                        .dataset_rows = 1000,
                        .longest_row = 64,
                        .device_memory_bytes = int64_t{4} << 30};
  if (!text.empty()) request.config_text = text;
  const absl::StatusOr<ResolvedConfig> resolved = ResolveConfig(request);
  ZEROD_RETURN_IF_ERROR(Verdict(resolved.status()));

  const absl::StatusOr<TrainConfig> stored = ParseConfig(resolved->config_json, 5);
  Require(stored.ok(), stored.status().message());
  Require(stored->batch.rows == resolved->config.batch.rows &&
              stored->batch.micro_batches == resolved->config.batch.micro_batches,
          "a resolved config means the same on any number of workers");
  for (const int64_t step : {int64_t{0}, int64_t{1}, resolved->steps}) {
    Require(std::isfinite(LearningRate(stored->schedule, step)), "the rate is finite");
  }
  const Plan plan{.request = request, .resolved = *resolved, .warnings = resolved->warnings};
  Require(!DescribePlan(plan, /*with_config=*/true).empty() && !PlanToJson(plan).empty(),
          "the plan can be shown");
  return absl::OkStatus();
}

std::vector<std::string> ModelConfigSeeds() {
  std::vector<std::string> seeds = {
      R"({"model_type": "qwen3", "num_hidden_layers": 2, "use_sliding_window": true,
          "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"],
          "rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 32, "mscale": 1}})",
      R"({"model_type": "llama", "num_hidden_layers": 1, "eos_token_id": [1, 2], "pad_token_id": -1,
          "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8,
                              "low_freq_factor": 1, "high_freq_factor": 4}})"};
  const std::string references = SourceFile("tests/fixtures/core/models.jsonl");
  for (const std::string_view line : absl::StrSplit(references, '\n', absl::SkipEmpty())) {
    seeds.push_back(FlattenJson(line).value().at("config").string);
  }
  return seeds;
}

absl::Status RunModelConfig(std::string_view input) {
  const absl::StatusOr<ModelSpec> spec = ParseModelSpec(input);
  if (absl::IsUnimplemented(spec.status())) return spec.status();  // It is left to transformers.
  ZEROD_RETURN_IF_ERROR(Verdict(spec.status()));
  Require(CountParameters(*spec) > 0, "a model has parameters");
  Require(EstimateRowActivations(*spec, Precision::kFp32, spec->max_positions) > 0,
          "a row takes memory");
  Require(spec->head_dim > 0 && spec->heads % spec->kv_heads == 0, "the heads fit");
  for (const double scale : spec->rope_scales) Require(std::isfinite(scale), "a scale is finite");
  return absl::OkStatus();
}

}  // namespace

const Target kConfig = {"config", ConfigSeeds, RunConfig};
const Target kModelConfig = {"model_config", ModelConfigSeeds, RunModelConfig};

}  // namespace zerod::fuzz
