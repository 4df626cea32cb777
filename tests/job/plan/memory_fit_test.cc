#include "job/plan/memory_fit.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "job/plan/plan_report.h"
#include "models/spec/lora_layout.h"
#include "tests/core/support.h"

namespace zerod {
namespace {

// A Llama of 6.7 billion parameters, on 8 workers.
ConfigRequest Llama(const ConfigFlags& flags = {}, std::vector<std::string> overrides = {}) {
  return {.overrides = std::move(overrides),
          .flags = flags,
          .workers = 8,
          .model = Must(ParseModelSpec(R"({"model_type": "llama"})")),
          .dataset_rows = 1000,
          .longest_row = 1024,
          .fastest_precision = Precision::kBf16};
}

TrainConfig Resolved(const ConfigRequest& request) { return Must(ResolveConfig(request)).config; }
MemoryFit FitOf(const ConfigRequest& request) { return MeasureFit(request, Resolved(request)); }

double StateBytesAParameter(ConfigFlags flags, std::vector<std::string> overrides = {}) {
  flags.batch_size = 16;
  flags.micro_batch_size = 1;
  const ConfigRequest request = Llama(flags, std::move(overrides));
  const WorkerMemory memory = FitOf(request).needed;
  return static_cast<double>(memory.weights + memory.gradients + memory.optimizer) /
         static_cast<double>(CountParameters(request.model));
}

TEST(MemoryEstimate, EachStageShardsOneMoreKindOfState) {
  EXPECT_NEAR(StateBytesAParameter({.stage = 0}), 2 + 4 + 12, 1e-3);
  EXPECT_NEAR(StateBytesAParameter({.stage = 1}), 2 + 4 + 12 / 8.0, 1e-3);
  EXPECT_NEAR(StateBytesAParameter({.stage = 2}), 2 + (4 + 12) / 8.0, 1e-3);
  EXPECT_NEAR(StateBytesAParameter({.stage = 3}), (4 + 12) / 8.0, 1e-3);
  EXPECT_NEAR(StateBytesAParameter({.stage = 1, .precision = Precision::kFp32}), 8 + 8 / 8.0, 1e-3);
  EXPECT_NEAR(StateBytesAParameter({.stage = 3, .precision = Precision::kFp32}), 16 / 8.0, 1e-3);
  EXPECT_NEAR(StateBytesAParameter({.stage = 1, .reproducible = true}), 2 + 16 / 8.0, 1e-3);
  EXPECT_NEAR(
      StateBytesAParameter({.stage = 3}, {"zero_optimization.param_persistence_threshold=1e9"}),
      2 + 16 / 8.0, 1e-3);
}

TEST(MemoryEstimate, CountsEachOptimizersMoments) {
  for (const auto& [type, bytes] : {std::pair{"SGD", 10}, {"Lion", 14}, {"Adagrad", 14}}) {
    EXPECT_NEAR(StateBytesAParameter({.stage = 0}, {std::string("optimizer.type=") + type}), bytes,
                1e-3);
  }
}

TEST(MemoryEstimate, OffloadLeavesOnlyTheUnitsInFlightAndTheActivations) {
  const WorkerMemory memory = FitOf(Llama({.stage = 3, .offload = true},
                                          {"zero_optimization.param_persistence_threshold=0"}))
                                  .needed;
  EXPECT_EQ(memory.offloaded, CountParameters(Llama().model) * 18 / 8);
  EXPECT_EQ(memory.total() - memory.offloaded,
            memory.program + memory.buffers + memory.activations);
  EXPECT_EQ(FitOf(Llama({.stage = 3})).needed.offloaded, 0);
}

TEST(MemoryEstimate, LorasBaseIsHeldOnceWithNoState) {
  const ConfigRequest request = Llama({.stage = 0, .lora_rank = 8});
  const int64_t adapters = Must(CountAdapterParameters(request.model, Resolved(request).lora));
  const WorkerMemory memory = FitOf(request).needed;
  EXPECT_EQ(memory.weights, 2 * (CountParameters(request.model) + adapters));
  EXPECT_EQ(memory.gradients + memory.optimizer, 16 * adapters);
}

TEST(MemoryEstimate, ActivationsFollowTheMicroBatchAndRecomputation) {
  const auto activations = [](int64_t rows, bool recompute) {
    return static_cast<double>(
        FitOf(Llama({.micro_batch_size = rows, .recompute = recompute})).needed.activations);
  };
  EXPECT_NEAR(activations(4, false) / activations(1, false), 4, 0.05);
  EXPECT_LT(activations(4, true), activations(4, false) / 5);
}

TEST(MemoryFit, AStageThatIsNotGivenRisesUntilTheJobFits) {
  for (const auto& [gib, own, with_config] :
       {std::tuple{200, 2, 0}, {70, 2, 1}, {40, 2, 2}, {25, 3, 3}}) {
    ConfigRequest request =
        Llama({.precision = Precision::kBf16, .micro_batch_size = 1, .worker_memory_gib = gib});
    EXPECT_EQ(Resolved(request).zero.stage, own) << gib;
    request.config_text = "{}";
    EXPECT_EQ(Resolved(request).zero.stage, with_config) << gib;
    EXPECT_TRUE(FitOf(request).fits());
    const std::string warnings = absl::StrJoin(Must(ResolveConfig(request)).warnings, "\n");
    EXPECT_EQ(absl::StrContains(warnings, "using stage"), with_config > 0);
  }
  EXPECT_EQ(Resolved(Llama({.stage = 1, .worker_memory_gib = 25})).zero.stage, 1);
}

TEST(MemoryFit, AMicroBatchThatIsNotGivenShrinksUnlessTheBitsMustStay) {
  ConfigRequest request = Llama({.precision = Precision::kBf16, .worker_memory_gib = 40});
  request.config_text = R"({"train_batch_size": 128, "zero_optimization": {"stage": 3}})";
  const BatchShape shrunk = Resolved(request).batch;
  EXPECT_LT(shrunk.rows, 16);
  EXPECT_EQ(shrunk.rows * shrunk.micro_batches, 128);
  EXPECT_TRUE(FitOf(request).fits());

  request.flags.reproducible = true;
  EXPECT_EQ(Resolved(request).batch.rows, 16);
  EXPECT_TRUE(IsRefused<int>(RequireFit(request, Resolved(request)), {"--micro-batch-size"}));
}

TEST(MemoryFit, AJobThatGoesOnKeepsItsBatchInAnyMemory) {
  for (const double gib : {1, 1000}) {
    ConfigRequest request = Llama({.worker_memory_gib = gib});
    request.earlier_batch = BatchShape{2, 4};
    EXPECT_EQ(Resolved(request).batch.rows, 2);
    request.config_text =
        R"({"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"})";
    EXPECT_EQ(Resolved(request).batch.rows, 2);
    EXPECT_EQ(Resolved(request).batch.micro_batches, 4);
  }
}

TEST(MemoryFit, ARefusalHasTheNumbersAndFlagsThatWork) {
  const auto refusal = [](const ConfigRequest& request) {
    return std::string(RequireFit(request, Resolved(request)).message());
  };
  ConfigRequest request = Llama({.stage = 0, .micro_batch_size = 1, .worker_memory_gib = 40});
  EXPECT_TRUE(Says(refusal(request), {FormatGiB(FitOf(request).needed.total()), "has 40.00 GiB",
                                      "would fit with --stage 2.", "--worker-memory"}));
  request.flags.stage = 2;
  EXPECT_EQ(refusal(request), "");

  // With one micro-batch a worker, the gradients would take what --recompute frees.
  request = Llama({.stage = 3, .batch_size = 64, .micro_batch_size = 1});
  request.flags.worker_memory_gib = static_cast<double>(FitOf(request).needed.total()) / kGiB - 0.5;
  EXPECT_TRUE(Says(refusal(request), {"would fit with --recompute."}));
  request.flags.recompute = true;
  EXPECT_EQ(refusal(request), "");

  request.flags.worker_memory_gib = 8;
  EXPECT_TRUE(Says(refusal(request),
                   {"--lora-rank 8, or with --nvme-path DIR, or with --workers 32 on a cluster"}));
  request.workers = 32;
  EXPECT_EQ(refusal(request), "");
}

TEST(MemoryFit, AdvisesEachLeanerWayAndThatThenFits) {
  const auto advice = [](const ConfigRequest& request) {
    return std::string(RequireFit(request, Resolved(request)).message());
  };
  ConfigRequest request =
      Llama({.stage = 3, .micro_batch_size = 1, .recompute = true, .worker_memory_gib = 95});
  request.workers = 1;
  EXPECT_TRUE(Says(advice(request), {"with --set optimizer.type=AdamW8bit,"}));
  request.overrides = {"optimizer.type=AdamW8bit"};
  EXPECT_EQ(advice(request), "");

  request.flags.worker_memory_gib = 10;
  EXPECT_TRUE(
      Says(advice(request), {"with --lora-rank 8 --quantize nf4, or with --nvme-path DIR,"}));
  ConfigRequest on_disk = request;
  on_disk.flags.nvme_path = "/disk";
  EXPECT_EQ(advice(on_disk), "");
  EXPECT_NEAR(static_cast<double>(FitOf(on_disk).needed.disk()) / CountParameters(request.model),
              2 + 4 + 4 + 2, 0.05);
  request.flags.quantize = "nf4";
  EXPECT_TRUE(IsRefused(ResolveConfig(request), {"--quantize", "--lora-rank"}));
  request.flags.lora_rank = 8;
  EXPECT_EQ(advice(request), "");
}

TEST(MemoryEstimate, CountsEachOptimizersState) {
  const auto bytes = [](const std::string& type) {
    return StateBytesAParameter({.stage = 0}, {"optimizer.type=" + type}) - 10;
  };
  EXPECT_NEAR(bytes("AdamW8bit"), 2 + 4 / 128.0, 1e-3);
  EXPECT_NEAR(bytes("Lamb"), 8, 1e-3);
  EXPECT_GT(bytes("Muon"), 4.1);  // The two tables have both of AdamW's moments.
  EXPECT_LT(bytes("Muon"), 4.6);
}

TEST(MemoryFit, OutOfMemoryNamesTheNeedAndFlagsThatWouldFit) {
  ConfigRequest request = Llama({.stage = 1, .micro_batch_size = 1});
  request.gpu_host = ConfigRequest::GpuHost{};
  const TrainConfig config = Resolved(request);
  const int64_t needed = FitOf(request).device_bytes();
  EXPECT_TRUE(Says(ExplainOutOfMemory(request, config, 40 * kGiB),
                   {"at stage 1 with micro-batches of 1", "needs about " + FormatGiB(needed),
                    "had 40.00 GiB. It would fit with --stage 2"}));
  EXPECT_LE(MeasureFit(request, WithLayout(config, 2, Offload::kNone)).device_bytes(), 40 * kGiB);
  EXPECT_TRUE(Says(ExplainOutOfMemory(request, config, 10 * kGiB), {"would fit with --offload"}));
  // The advice is never to change nothing.
  EXPECT_TRUE(Says(ExplainOutOfMemory(request, config, 80 * kGiB),
                   {"more than the estimated " + FormatGiB(needed), "would fit with --stage 2"}));
}

TEST(Plan, ItsConfigIsWholeAndGivesTheSameJob) {
  ConfigRequest request = Llama({.batch_size = 32, .micro_batch_size = 2, .worker_memory_gib = 40});
  const Plan plan{.request = request, .resolved = Must(ResolveConfig(request)), .warnings = {"a"}};
  const FlatJson json = Must(FlattenJson(PlanToJson(plan)));
  EXPECT_EQ(json.at("bytes_per_worker").whole(), FitOf(request).needed.total());
  EXPECT_EQ(json.at("warnings").text, R"(["a"])");
  EXPECT_EQ(json.at("layouts").items.size(), 7);
  EXPECT_EQ(json.at("config.gradient_accumulation_steps").whole(), 2);

  FlatJson config;
  for (const auto& [path, leaf] : json) {
    if (IsUnder(path, "config")) config.emplace(path.substr(path.find('.') + 1), leaf);
  }
  request.config_text = WriteJson(config);
  request.flags = {};
  EXPECT_EQ(Must(ResolveConfig(request)).config_json, plan.resolved.config_json);
}

// One GPU of 80 GiB, for a model whose states alone take 100.
ConfigRequest OnOneGpu(const ConfigFlags& flags, int64_t host_bytes) {
  ConfigRequest request = Llama(flags);
  request.workers = request.workers_per_device = 1;
  request.device_memory_bytes = 80 * kGiB;
  request.gpu_host = {.gpus = 1, .memory_bytes = host_bytes};
  return request;
}

TEST(FitOnGpus, OffloadIsAdvisedAndLeavesTheGpu) {
  const ConfigRequest plain = OnOneGpu({.stage = 2, .micro_batch_size = 1}, 256 * kGiB);
  const absl::Status refusal = RequireFit(plain, Resolved(plain));
  EXPECT_TRUE(absl::StrContains(refusal.message(), "would fit with --offload. ")) << refusal;
  const MemoryFit fit =
      FitOf(OnOneGpu({.stage = 2, .micro_batch_size = 1, .offload = true}, 256 * kGiB));
  EXPECT_TRUE(fit.fits());
  EXPECT_GT(fit.needed.total(), 80 * kGiB);
  EXPECT_EQ(fit.device_bytes(), fit.needed.total() - fit.needed.offloaded);
}

TEST(FitOnGpus, NcclTakesMoreForEachOtherGpuOfTheHost) {
  ConfigRequest request = OnOneGpu({.stage = 3, .micro_batch_size = 1}, 256 * kGiB);
  request.gpu_host = {.gpus = 8};
  EXPECT_EQ(FitOf(request).needed.program, 2 * kGiB);
  request.workers = request.workers_per_device = 8;
  EXPECT_GT(FitOf(request).needed.program, 46 * kGiB / 10);
}

TEST(FitOnGpus, DropoutInAttentionDoesNotShrinkTheDefaultMicroBatch) {
  ConfigRequest request = OnOneGpu({.batch_size = 64}, 256 * kGiB);
  request.model = Must(ParseModelSpec(R"({"model_type": "gpt2"})"));
  EXPECT_EQ(Resolved(request).batch.rows, 32);
  const int64_t on_gpu = EstimateRowActivations(request.model, Precision::kBf16, 1024, true);
  request.model.attention_dropout = 0;
  EXPECT_EQ(EstimateRowActivations(request.model, Precision::kBf16, 1024, true), on_gpu);
  // A CPU does not keep the outputs of a block's two norms.
  EXPECT_EQ(on_gpu - EstimateRowActivations(request.model, Precision::kBf16, 1024),
            12 * 2 * 1024 * 768 * 2);
}

TEST(FitOnGpus, WhatIsOffloadedMustFitTheHost) {
  const ConfigRequest request =
      OnOneGpu({.stage = 2, .micro_batch_size = 1, .offload = true}, 64 * kGiB);
  const absl::Status refusal = RequireFit(request, Resolved(request));
  EXPECT_TRUE(absl::StrContains(refusal.message(), "not fit in the host's memory")) << refusal;
}

}  // namespace
}  // namespace zerod
