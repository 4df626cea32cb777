#include "worker/rank/trainer/lm_workload.h"

#include <ATen/ATen.h>

#include <filesystem>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "engine/check.h"
#include "models/hf/added_tokens.h"
#include "models/hf/base_weights.h"
#include "models/hf/folder_layout.h"
#include "models/hf/model_folder.h"
#include "models/hf/peft_adapter.h"
#include "models/lm/random_weights.h"
#include "worker/rank/trainer/micro_batch.h"
#include "zerod/construction.h"
#include "zerod/lora.h"

namespace zerod {
namespace {

// LoRA in fp32 keeps a 16-bit base as its files have it.
std::optional<at::ScalarType> NarrowBaseType(const BuiltInSpec& job, const TrainConfig& config) {
  const Precision stored = job.weights_precision.value_or(Precision::kFp32);
  if (config.lora.rank == 0 || config.precision != Precision::kFp32 || stored == Precision::kFp32) {
    return std::nullopt;
  }
  return stored == Precision::kBf16 ? at::kBFloat16 : at::kHalf;
}

Initializer InitializerFrom(const WeightReader& read) {
  return [read](const std::string& name, int64_t offset, const at::Tensor& out) {
    ThrowIfError(read(name, offset, {out.data_ptr<float>(), static_cast<size_t>(out.numel())}));
  };
}

}  // namespace

LmWorkload::LmWorkload(Job& job)
    : TokenWorkload(job),
      stored_(ValueOrThrow(ReadModelSpec(inputs_.files_dir()))),
      spec_(WithJobsTokens(stored_, inputs_)),
      adapter_(ValueOrThrow(Adapter::Of(spec_, config_.lora))),
      base_(inputs_.from_scratch ? nullptr : ReadBase(inputs_, stored_)),
      engine_(MakeEngine()) {
  RequireSameWeights(stored_, base_);
  if (config_.fp8.enabled) {
    std::cerr << "FP8 is " << (Fp8IsNative(job.world().device()) ? "native" : "emulated") << " on "
              << job.world().device() << '\n';
  }
}

std::shared_ptr<CausalLm> LmWorkload::MakeModel() const {
  ModelOptions options{.recompute = config_.recompute};
  if (config_.fp8.enabled) options.fp8 = {config_.fp8.history, config_.fp8.use_latest};
  for (const ParameterSpec& parameter : adapter_.parameters) {
    if (parameter.name.ends_with(kTokenRows))
      options.token_rows.emplace(absl::StripSuffix(parameter.name, kTokenRows));
  }
  std::shared_ptr<CausalLm> model = [&] {
    const ShardedScope sharded(job_.world());
    const EmptyScope empty;
    return std::make_shared<CausalLm>(spec_, options);
  }();
  if (adapter_.layers.empty()) return model;
  LoraOptions lora{config_.lora.rank, config_.lora.alpha, config_.lora.dropout, {}};
  for (const LoraLayer& layer : adapter_.layers) lora.target_modules.push_back(layer.name);
  const EmptyScope empty;
  AddLora(*model, lora);
  const auto parameters = model->named_parameters();
  for (const ParameterSpec& parameter : adapter_.parameters)
    parameters[parameter.name].requires_grad_();
  return model;
}

Initializer LmWorkload::MakeInitializer() const {
  const uint64_t seed = config_.seed.value_or(kDefaultSeed);
  const Initializer fresh = WithNewAdapters(
      base_ ? InitializerFrom(base_) : RandomWeights(spec_, seed), adapter_.layers, seed);
  const std::filesystem::path given =
      inputs_.adapter_digest.empty() ? ""
                                     : std::filesystem::path(inputs_.files_dir()) / kAdapterDir;
  return InitializerFrom(ValueOrThrow(ReadStartOfAdapter(
      spec_, given, [fresh](const std::string& name, int64_t offset, std::span<float> out) {
        fresh(name, offset, at::from_blob(out.data(), {std::ssize(out)}, at::kFloat));
        return absl::OkStatus();
      })));
}

Engine<CausalLm> LmWorkload::MakeEngine() const {
  const std::shared_ptr<CausalLm> model = MakeModel();
  EngineOptions options{
      .initializer = MakeInitializer(), .coordinator = EngineCoordinator(), .overlap_gather = true};
  if (options.coordinator) {
    options.groups = {ParametersWithoutDecay(*model)};
    // Not in a frozen engine, where it would round the adapter too.
    options.frozen_matrix_type = NarrowBaseType(inputs_, config_);
  }
  return {model, job_.world(), EngineConfig(), options};
}

Workload::Loss LmWorkload::Forward(Split split, std::span<const int64_t> rows, uint64_t /*seed*/) {
  const MicroBatch batch = MakeMicroBatch(DataOf(split), rows);
  return {engine_.Forward(batch.ids, batch.targets, batch.examples), batch.tokens};
}

absl::StatusOr<std::string> LmWorkload::Export(bool writes, const WeightReader& trained) {
  std::map<std::string, std::string> files;
  if (writes) {
    ZEROD_ASSIGN_OR_RETURN(files, FilesOfResult());
  }
  const ResultFolders out = FoldersOfResult();
  WeightReader read = trained;
  if (!adapter_.layers.empty()) {
    Adapter adapter = adapter_;
    adapter.read = trained;
    absl::StatusOr<std::string> hash =
        ExportAdapter(spec_, adapter, inputs_.from_scratch ? "" : inputs_.model_dir, files,
                      writes ? out.adapter : "");
    if (!hash.ok() || inputs_.no_merge) return hash;
    // The engine may also have rounded the rows that were added to a table.
    if (inputs_.RoundsItsBase(config_) || (base_ && inputs_.vocab > 0)) {
      if (writes && inputs_.weights_digest)
        ZEROD_RETURN_IF_ERROR(CheckBase(inputs_, stored_, base_));
      read = base_;
    }
    read = MergeAdapter(spec_, adapter, read);
  }
  return writes ? ExportModel(spec_, read, files, job_.spec().export_precision, out.model)
                : HashWeights(spec_, read);
}

}  // namespace zerod
