// LoRA through `zerod train` and `zerod export`.

#include <ATen/ATen.h>

#include "models/lm/random_weights.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/files.h"
#include "storage/safetensors.h"
#include "tests/engine/support/ranks.h"
#include "tests/support/paths.h"
#include "tests/worker/rank/plain_model.h"
#include "tests/worker/rank/tiny_job.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

const std::string kBatchKeys = R"("train_batch_size": 4, "train_micro_batch_size_per_gpu": 1, )";
const std::string kAdam = kBatchKeys + R"("optimizer": {"type": "AdamW", "params": {"lr": 0.01}})";

// By the names in the model.
NamedWeights ReadAdapter(const fs::path& parent) {
  const File file = File::Open(parent / "adapter/adapter_model.safetensors").value();
  const std::vector<StoredTensor> tensors = ReadSafetensorsHeader(file).value();
  NamedWeights factors;
  for (const StoredTensor& tensor : tensors) {
    std::vector<float> values(tensor.numel());
    EXPECT_EQ(ReadFloats(file, tensor, 0, values), absl::OkStatus());
    factors[tensor.name.substr(std::size("base_model.model"))] =
        at::tensor(values).view(tensor.shape);
  }
  return factors;
}

NamedWeights Merged(const ModelSpec& spec, NamedWeights weights, const NamedWeights& factors,
                    double scale) {
  for (auto& [name, weight] : weights) {
    const std::string layer = name.substr(0, name.rfind('.'));
    if (!name.ends_with(".weight") || !factors.contains(layer + ".lora_A.weight")) continue;
    const at::Tensor change =
        factors.at(layer + ".lora_B.weight").mm(factors.at(layer + ".lora_A.weight"));
    weight = weight + scale * (spec.architecture == "GPT2LMHeadModel" ? change.t() : change);
  }
  return weights;
}

void ExpectNear(const NamedWeights& actual, const NamedWeights& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, value] : actual) {
    EXPECT_TRUE(Near(value, expected.at(name), tolerance)) << name;
  }
}

ProcessResult Export(const fs::path& run, const fs::path& out) {
  return RunProcess({BuiltProgram("zerod"), "export", run, "--out", out});
}

void ExpectPlainLora(const ModelFixture& model) {
  constexpr int kSteps = 5;
  const ModelSpec spec = model.Spec();
  const std::vector<Row> rows = UnevenRows(4);
  TinyJob job(model, rows);
  const TrainRun run = job.Run(
      kBatchKeys + R"("gradient_clipping": 0, "optimizer": {"type": "SGD", "params": {"lr": 0.5}})",
      "--steps 5 --seed 3 --lora-rank 4 --lora-alpha 6 --lora-targets all-linear --stage 3 "
      "--workers 2 --precision fp32");

  const std::vector<LoraLayer> layers =
      ListLoraLayers(spec, {.rank = 4, .target_modules = {"all-linear"}}).value();
  NamedWeights factors;
  for (const LoraLayer& layer : layers) {
    const at::Tensor a = at::empty(layer.a.shape);
    WithNewAdapters(nullptr, layers, 3)(layer.a.name, 0, a.view(-1));
    EXPECT_NEAR(a.abs().max().item<double>() * std::sqrt(a.size(1)), 0.95, 0.05);
    factors[layer.a.name] = a.requires_grad_();
    factors[layer.b.name] = at::zeros(layer.b.shape).requires_grad_();
  }
  const NamedWeights base = ReadWeights(job.model_dir());
  for (int step = 0; step < kSteps; ++step) {
    const NamedWeights weights = Merged(spec, base, factors, 1.5);
    std::vector<at::Tensor> logits, targets;
    for (const Row& row : rows) {
      logits.push_back(PlainLogits(spec, weights, at::tensor(row.ids)).slice(0, 0, -1));
      targets.push_back(at::tensor(row.labels).slice(0, 1));
    }
    const at::Tensor loss = at::cross_entropy_loss(at::cat(logits), at::cat(targets));
    EXPECT_NEAR(run.metrics.at(step).loss, loss.item<double>(), 1e-5);
    loss.backward();
    for (const auto& [name, factor] : factors) {
      factor.detach().sub_(factor.grad(), 0.5);
      factor.mutable_grad().reset();
    }
  }
  EXPECT_LT(run.metrics.back().loss, run.metrics.front().loss - 0.05);
  ExpectNear(ReadAdapter(job.out()), factors, 1e-5);
  ExpectNear(ReadWeights(job.out() / "model"), Merged(spec, base, factors, 1.5), 1e-5);
}

TEST(Lora, MatchesAPlainLoopInBothFamilies) {
  RunProcesses(1, [](int) {
    ExpectPlainLora(ModelFixture::Gpt2());
    ExpectPlainLora(ModelFixture::Llama());
  });
}

TEST(Lora, AnAdapterSavedAtStage3IsThatOfStage0) {
  ModelFixture model = ModelFixture::Llama();
  model.config["hidden_size"] = "16";
  model.config["num_hidden_layers"] = "1";
  TinyJob job(model);
  const std::string flags =
      "--steps 3 --reproducible --lora-rank 2 --lora-targets q_proj --workers 2 "
      "--set zero_optimization.stage3_param_persistence_threshold=0 --stage ";
  job.Run(kAdam, flags + "0");
  const NamedWeights expected = ReadAdapter(job.out());
  job.Run(kAdam, flags + "3");
  const NamedWeights saved = ReadAdapter(job.out());
  ASSERT_EQ(saved.size(), 2);
  const at::Tensor& b = saved.at("model.layers.0.self_attn.q_proj.lora_B.weight");
  EXPECT_EQ(saved.begin()->second.sizes(), at::IntArrayRef({2, 16}));
  EXPECT_EQ(b.sizes(), at::IntArrayRef({16, 2}));
  EXPECT_TRUE(b.all().item<bool>());
  ExpectNear(saved, expected, 0);
}

TEST(Lora, TheBitsDependOnNeitherLayoutNorRecomputationNorResuming) {
  TinyJob job(ModelFixture::Gpt2());
  const auto hash = [&](const std::string& flags, const std::string& dropout = "0.2") {
    return job
        .Run(kAdam,
             flags + " --reproducible --precision bf16 --lora-rank 4 --lora-dropout " + dropout)
        .summary->weights_hash;
  };
  const std::string first = hash("--steps 4 --stage 0 --workers 1");
  EXPECT_EQ(hash("--steps 4 --stage 2 --workers 3 --recompute"), first);
  EXPECT_EQ(hash("--steps 4 --stage 3 --workers 2 --recompute"), first);
  EXPECT_NE(hash("--steps 4 --stage 0 --workers 1", "0"), first);

  EXPECT_NE(hash("--steps 2 --stage 1 --workers 2"), first);
  const NamedWeights halfway = ReadAdapter(job.out());
  job.ReuseOut();
  EXPECT_EQ(hash("--steps 4 --stage 3 --workers 3"), first);
  EXPECT_TRUE(IsFile(job.out() / "adapter.old/adapter_config.json"));
  EXPECT_FALSE(ReadAdapter(job.out()).begin()->second.equal(halfway.begin()->second));
}

// Rewrites a checkpoint as release 0.1 saved it: with the frozen base. Only its values remain.
void AddBaseToCheckpoint(const fs::path& dir, const NamedWeights& base) {
  const Checkpoint saved = Checkpoint::Open(dir).value();
  CheckpointHeader header = saved.header();
  header.job.erase("omits_base");
  NamedWeights values = base;
  for (const CheckpointTensor& tensor : std::exchange(header.tensors, {})) {
    const at::Tensor value = values[tensor.name] = at::empty(tensor.shape);
    ASSERT_TRUE(saved
                    .ReadFloats(tensor.name, kValueSlot, 0,
                                std::span(value.data_ptr<float>(), value.numel()))
                    .ok());
  }
  std::vector<ShardPiece> pieces;
  for (const auto& [name, value] : values) {
    header.tensors.push_back(
        {.name = name, .shape = value.sizes().vec(), .slots = {{kValueSlot, "F32"}}});
    pieces.push_back(
        {name, kValueSlot, "F32", 0, {static_cast<const char*>(value.data_ptr()), value.nbytes()}});
  }
  const CheckpointRoot root(dir.parent_path());
  const SaveId id{dir.filename(), "old"};
  const std::string record = root.WriteShard(id, 0, pieces).value();
  ASSERT_TRUE(root.Publish(id, header, {&record, 1}).ok());
}

TEST(Lora, MergesIntoTheStoredWeightsAndSoDoesAnExport) {
  ModelFixture model = ModelFixture::Llama();
  TinyJob job(model);
  const TrainRun run = job.Run(
      kAdam, "--steps 2 --precision bf16 --lora-rank 2 --lora-alpha 2 --stage 3 --workers 2");
  const NamedWeights adapter = ReadAdapter(job.out());
  EXPECT_EQ(adapter.size(), 8);  // A and B of q_proj and v_proj, in two layers.
  NamedWeights base = ReadWeights(job.model_dir());
  ExpectNear(ReadWeights(job.out() / "model"), Merged(model.Spec(), base, adapter, 1), 1e-7);

  const fs::path exported = job.out() / "exported";
  EXPECT_THAT(Export(job.out(), exported).output(), HasSubstr(run.summary->weights_hash));
  ExpectNear(ReadAdapter(exported), adapter, 0);

  // With other weights in its place, or none, an older checkpoint's copy has to do.
  for (auto& [name, weight] : base) weight = weight.to(at::kBFloat16).to(at::kFloat);
  model.fill = [](const ParameterSpec&, std::span<float> values) { std::ranges::fill(values, 1); };
  model.Write(job.model_dir());
  EXPECT_THAT(Export(job.out(), exported).output(), HasSubstr("it has only the adapter"));
  AddBaseToCheckpoint(job.out() / "checkpoints/step-2", base);
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(Export(job.out(), exported).output(), HasSubstr("16-bit copy"));
    ExpectNear(ReadWeights(exported), Merged(model.Spec(), base, adapter, 1), 1e-7);
    fs::remove_all(job.model_dir());
  }
}

}  // namespace
}  // namespace zerod
