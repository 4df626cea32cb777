#include "worker/rank/trainer.h"

#include <ATen/ATen.h>

#include <filesystem>
#include <iostream>

#include "core/job_spec.h"
#include "worker/comm/check.h"
#include "worker/models/folder/export_model.h"
#include "worker/models/folder/model_folder.h"
#include "worker/models/random_weights.h"
#include "worker/rank/micro_batch.h"
#include "zerod/construction.h"

namespace zerod {
namespace {

Initializer StoredWeights(const std::string& dir, const ModelSpec& spec) {
  return [weights = ValueOrThrow(ModelWeights::Open(dir, spec))](
             const std::string& name, int64_t offset, const at::Tensor& out) {
    ThrowIfError(
        weights.Read(name, offset, {out.data_ptr<float>(), static_cast<size_t>(out.numel())}));
  };
}

}  // namespace

Trainer::Trainer(Job& job)
    : job_(job),
      config_(ValueOrThrow(ParseConfig(job.config(), job.world().size()))),
      spec_(ValueOrThrow(ReadModelSpec(job.spec().model_dir))),
      data_(ValueOrThrow(TokenCache::Open(job.spec().token_cache))),
      plan_{config_.batch, data_.rows(), job.spec().shuffle, config_.seed.value_or(kDefaultSeed),
            job.spec().row_limit},
      engine_(MakeEngine()) {
  if (config_.fp8.enabled) {
    std::cerr << "FP8 is " << (Fp8IsNative(job.world().device()) ? "native" : "emulated") << " on "
              << job.world().device() << '\n';
  }
}

Engine<CausalLm> Trainer::MakeEngine() const {
  ModelOptions options{.recompute = config_.recompute};
  if (config_.fp8.enabled) options.fp8 = {config_.fp8.history, config_.fp8.use_latest};
  const std::shared_ptr<CausalLm> model = [&] {
    const ShardedScope sharded(job_.world());
    const EmptyScope empty;
    return MakeCausalLm(spec_, options);
  }();
  return {model,
          job_.world(),
          job_.config(),
          {.groups = {ParametersWithoutDecay(*model)},
           .initializer = job_.spec().from_scratch ? RandomWeights(spec_, plan_.seed)
                                                   : StoredWeights(job_.spec().model_dir, spec_),
           .coordinator = job_.coordinator()}};
}

void Trainer::ComputeGradients() {
  const int64_t step = engine_.steps() + 1;
  const int64_t targets = CountStepTargets(data_, plan_, step);
  const at::Device device = job_.world().device();
  for (int64_t round = 0; round < engine_.rounds_per_step(); ++round) {
    const std::optional<int64_t> number = engine_.micro_batch();
    const MicroBatch batch =
        MakeMicroBatch(data_, number ? plan_.Rows(step, *number) : std::vector<int64_t>());
    engine_.CountTokens(batch.tokens);
    engine_.Backward(engine_.Forward(batch.ids.to(device), batch.targets.to(device)), targets);
  }
}

void Trainer::WriteResult() {
  const auto parameters = engine_.module().named_parameters();
  const WeightReader read = [&](const std::string& name, int64_t offset, std::span<float> out) {
    engine_.ReadParameter(parameters[name], offset,
                          at::from_blob(out.data(), {std::ssize(out)}, at::kFloat));
    return absl::OkStatus();
  };
  const JobSpec& job = job_.spec();
  job_.RequireCurrent();
  job_.set_weights_hash(ValueOrThrow(
      job_.world().is_global_zero() ? ExportModel(spec_, read, job.model_dir, job.export_precision,
                                                  std::filesystem::path(job.out_dir) / "model")
                                    : HashWeights(spec_, read)));
}

}  // namespace zerod
