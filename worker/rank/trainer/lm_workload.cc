#include "worker/rank/trainer/lm_workload.h"

#include <ATen/ATen.h>

#include <filesystem>
#include <iostream>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "engine/check.h"
#include "engine/comm/communicator.h"
#include "models/hf/export_adapter.h"
#include "models/hf/folder_layout.h"
#include "models/hf/job_files.h"
#include "models/hf/model_folder.h"
#include "models/hf/weights_digest.h"
#include "models/lm/random_weights.h"
#include "worker/rank/trainer/micro_batch.h"
#include "zerod/construction.h"
#include "zerod/lora.h"

namespace zerod {
namespace {

constexpr char kOthers[] = "it has others";

const BuiltInSpec& RequireBuiltIn(const JobSpec& job) {
  ZEROD_REQUIRE(job.built_in() != nullptr,
                "this rank program runs only the built-in models, and the job's is ",
                job.model_name());
  return *job.built_in();
}

absl::Status WeightsAreGone(const BuiltInSpec& job, std::string_view how) {
  return absl::InvalidArgumentError(absl::StrCat(
      job.model_dir, " no longer has the weights that the job was prepared with (", how,
      "). Put them back, or give --model their new folder, and run the job again"));
}

// The files stay open, so they may be moved or replaced. An error shows only in a read.
WeightReader StoredWeights(const BuiltInSpec& job, const ModelSpec& spec) {
  if (job.from_scratch) return nullptr;
  return [&job, weights = ModelWeights::Open(job.model_dir, spec)](
             const std::string& name, int64_t offset, std::span<float> out) {
    if (!weights.ok()) return WeightsAreGone(job, weights.status().message());
    const absl::Status status = weights->Read(name, offset, out);
    return absl::IsDataLoss(status) ? WeightsAreGone(job, status.message()) : status;
  };
}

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
    : job_(job),
      inputs_(RequireBuiltIn(job.spec())),
      config_(ValueOrThrow(ParseConfig(job.config(), job.world().size()))),
      spec_(ValueOrThrow(ReadModelSpec(inputs_.files_dir()))),
      adapters_(ValueOrThrow(ListLoraLayers(spec_, config_.lora))),
      stored_(StoredWeights(inputs_, spec_)),
      data_(ValueOrThrow(TokenCache::Open(inputs_.token_cache))),
      engine_(MakeEngine()) {
  if (engine_.steps() == 0 || inputs_.RoundsItsBase(config_)) RequireSameWeights();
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
           .coordinator = job_.coordinator(),
           .overlap_gather = true,
           .frozen_matrix_type = NarrowBaseType(inputs_, config_)}};
}

// It comes after the loading, so that it also finds what changed during that.
void LmWorkload::RequireSameWeights() const {
  if (!stored_ || !inputs_.weights_digest) return;
  const World& world = job_.world();
  const uint64_t part = ValueOrThrow(DigestWeights(spec_, stored_, world.rank(), world.size()));
  uint64_t sum = 0;
  for (const std::string& term :
       world.communicator().GatherStrings("check the weights", absl::StrCat(part))) {
    sum += std::stoull(term);
  }
  if (absl::StrCat(sum) != *inputs_.weights_digest) ThrowIfError(WeightsAreGone(inputs_, kOthers));
}

int64_t LmWorkload::CountRows(Split split) const {
  return split == Split::kEval && !held_out_ ? 0 : DataOf(split).rows();
}

Workload::Loss LmWorkload::Forward(Split split, std::span<const int64_t> rows, uint64_t /*seed*/) {
  const MicroBatch batch = MakeMicroBatch(DataOf(split), rows);
  return {engine_.Forward(batch.ids, batch.targets, batch.examples), batch.tokens};
}

absl::StatusOr<std::string> LmWorkload::Export(bool writes, const ParameterReader& gather) {
  const auto parameters = engine_.module().named_parameters();
  WeightReader read = [&](const std::string& name, int64_t offset, std::span<float> out) {
    return gather(parameters[name], offset, out);
  };
  const JobSpec& job = job_.spec();
  const std::filesystem::path out = job.out_dir;
  if (!adapters_.empty()) {
    const Adapter adapter{config_.lora, adapters_, read};
    const std::string base_dir = inputs_.from_scratch ? "" : inputs_.model_dir;
    ZEROD_RETURN_IF_ERROR(writes ? ExportAdapter(spec_, adapter, base_dir, out / kAdapterDir)
                                 : ReadThroughAdapter(adapter));
    if (inputs_.RoundsItsBase(config_)) {
      read = inputs_.weights_digest ? CheckingDigest(spec_, stored_, *inputs_.weights_digest,
                                                     WeightsAreGone(inputs_, kOthers))
                                    : stored_;
    }
    read = MergeAdapter(spec_, adapter, read);
  }
  if (!writes) return HashWeights(spec_, read);
  ZEROD_ASSIGN_OR_RETURN(auto files, ReadModelFiles(inputs_.files_dir()));
  return ExportModel(spec_, read, WithJobsChatSettings(std::move(files), inputs_),
                     job.export_precision, out / "model");
}

}  // namespace zerod
