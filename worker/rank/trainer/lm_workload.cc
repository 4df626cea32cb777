#include "worker/rank/trainer/lm_workload.h"

#include <ATen/ATen.h>

#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <string>

#include "engine/check.h"
#include "models/hf/export_adapter.h"
#include "models/hf/folder_layout.h"
#include "models/hf/job_files.h"
#include "models/hf/model_folder.h"
#include "models/lm/random_weights.h"
#include "worker/rank/trainer/micro_batch.h"
#include "zerod/construction.h"
#include "zerod/lora.h"

namespace zerod {
namespace {

const BuiltInSpec& RequireBuiltIn(const JobSpec& job) {
  ZEROD_REQUIRE(job.built_in() != nullptr,
                "this rank program runs only the built-in models, and the job's is ",
                job.model_name());
  return *job.built_in();
}

WeightReader StoredWeights(const BuiltInSpec& job, const ModelSpec& spec) {
  if (job.from_scratch) return nullptr;
  return std::bind_front(&ModelWeights::Read,
                         ValueOrThrow(ModelWeights::Open(job.model_dir, spec)));
}

std::map<std::string, std::string> FilesToExport(const BuiltInSpec& job) {
  return WithJobsChatTemplate(ValueOrThrow(ReadModelFiles(job.model_dir)), job);
}

Initializer InitializerFrom(const WeightReader& read) {
  return [read](const std::string& name, int64_t offset, const at::Tensor& out) {
    ThrowIfError(read(name, offset, {out.data_ptr<float>(), static_cast<size_t>(out.numel())}));
  };
}

}  // namespace

LmWorkload::LmWorkload(Job& job)
    : job_(job),
      inputs_(RequireBuiltIn(job.spec())),
      config_(ValueOrThrow(ParseConfig(job.config(), job.world().size()))),
      spec_(ValueOrThrow(ReadModelSpec(inputs_.model_dir))),
      adapters_(ValueOrThrow(ListLoraLayers(spec_, config_.lora))),
      stored_(StoredWeights(inputs_, spec_)),
      data_(ValueOrThrow(TokenCache::Open(inputs_.token_cache))),
      engine_(MakeEngine()) {
  if (!inputs_.eval_cache.empty()) {
    held_out_ = ValueOrThrow(TokenCache::Open(inputs_.eval_cache));
  }
  if (config_.fp8.enabled) {
    std::cerr << "FP8 is " << (Fp8IsNative(job.world().device()) ? "native" : "emulated") << " on "
              << job.world().device() << '\n';
  }
}

Engine<CausalLm> LmWorkload::MakeEngine() const {
  ModelOptions options{.recompute = config_.recompute};
  if (config_.fp8.enabled) options.fp8 = {config_.fp8.history, config_.fp8.use_latest};
  const std::shared_ptr<CausalLm> model = [&] {
    const ShardedScope sharded(job_.world());
    const EmptyScope empty;
    return std::make_shared<CausalLm>(spec_, options);
  }();
  if (!adapters_.empty()) {
    LoraOptions lora{config_.lora.rank, config_.lora.alpha, config_.lora.dropout, {}};
    for (const LoraLayer& layer : adapters_) lora.target_modules.push_back(layer.name);
    const EmptyScope empty;
    AddLora(*model, lora);
  }
  const uint64_t seed = config_.seed.value_or(kDefaultSeed);
  const Initializer base = stored_ ? InitializerFrom(stored_) : RandomWeights(spec_, seed);
  return {model,
          job_.world(),
          job_.config(),
          {.groups = {ParametersWithoutDecay(*model)},
           .initializer = WithNewAdapters(base, adapters_, seed),
           .coordinator = job_.coordinator()}};
}

int64_t LmWorkload::CountRows(Split split) const {
  return split == Split::kEval && !held_out_ ? 0 : DataOf(split).rows();
}

Workload::Loss LmWorkload::Forward(Split split, std::span<const int64_t> rows, uint64_t /*seed*/) {
  const MicroBatch batch = MakeMicroBatch(DataOf(split), rows);
  return {engine_.Forward(batch.ids, batch.targets, batch.examples), batch.tokens};
}

std::string LmWorkload::Export(bool writes) {
  const auto parameters = engine_.module().named_parameters();
  WeightReader read = [&](const std::string& name, int64_t offset, std::span<float> out) {
    engine_.ReadParameter(parameters[name], offset,
                          at::from_blob(out.data(), {std::ssize(out)}, at::kFloat));
    return absl::OkStatus();
  };
  const JobSpec& job = job_.spec();
  const std::filesystem::path out = job.out_dir;
  if (!adapters_.empty()) {
    const Adapter adapter{config_.lora, adapters_, read};
    const std::string base = inputs_.from_scratch ? "" : inputs_.model_dir;
    ThrowIfError(writes ? ExportAdapter(spec_, adapter, base, out / kAdapterDir)
                        : ReadThroughAdapter(adapter));
    // The engine's copy of the base may be rounded.
    read = MergeAdapter(spec_, adapter, stored_ ? stored_ : read);
  }
  return ValueOrThrow(
      writes ? ExportModel(spec_, read, FilesToExport(inputs_), job.export_precision, out / "model")
             : HashWeights(spec_, read));
}

}  // namespace zerod
