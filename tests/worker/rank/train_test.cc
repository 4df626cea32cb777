// `zerod train` with the real rank: its numbers, and their bits.

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <cmath>
#include <fstream>
#include <numeric>
#include <set>

#include "tests/engine/support/ranks.h"
#include "tests/worker/rank/plain_model.h"
#include "tests/worker/rank/tiny_job.h"

namespace zerod {
namespace {

// Four micro-batches, which three workers cannot share evenly.
constexpr int kBatch = 8;
const std::string kConfig = R"(
    "train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.5,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "eps": 1e-6, "weight_decay": 0.1}})";

std::string Layout(int stage, int workers) {
  return absl::StrCat(" --stage ", stage, " --workers ", workers);
}

struct PlainRun {
  std::vector<double> losses;
  std::vector<double> norms;
  std::vector<int64_t> tokens;
  NamedWeights weights;
};

PlainRun TrainPlainly(const ModelSpec& spec, NamedWeights weights, const std::vector<Row>& rows,
                      int steps) {
  std::vector<at::Tensor> all;
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const auto& [name, weight] : weights) {
    const bool decays = !name.ends_with("bias") && name.find("ln_") == std::string::npos &&
                        name.find("norm") == std::string::npos;
    all.push_back(weight);
    groups.emplace_back(
        std::vector{weight},
        std::make_unique<torch::optim::AdamWOptions>(
            torch::optim::AdamWOptions(1e-3).eps(1e-6).weight_decay(decays ? 0.1 : 0)));
  }
  torch::optim::AdamW optimizer(groups);
  PlainRun run;
  for (int step = 0; step < steps; ++step) {
    std::vector<at::Tensor> logits;
    std::vector<at::Tensor> targets;
    run.tokens.push_back(0);
    for (int i = 0; i < kBatch; ++i) {
      const Row& row = rows[(step * kBatch + i) % rows.size()];
      logits.push_back(PlainLogits(spec, weights, at::tensor(row.ids)).slice(0, 0, -1));
      targets.push_back(at::tensor(row.labels).slice(0, 1));
      run.tokens.back() += std::ssize(row.ids);
    }
    optimizer.zero_grad();
    const at::Tensor loss = at::cross_entropy_loss(at::cat(logits), at::cat(targets));
    loss.backward();
    run.losses.push_back(loss.item<double>());
    run.norms.push_back(torch::nn::utils::clip_grad_norm_(all, 0.5));
    optimizer.step();
  }
  run.weights = std::move(weights);
  return run;
}

void ExpectWeights(const std::filesystem::path& out, const NamedWeights& expected,
                   double tolerance) {
  for (const auto& [name, weight] : ReadWeights(out / "model")) {
    EXPECT_TRUE(Near(weight, expected.at(name), tolerance)) << name;
  }
}

void ExpectPlainTraining(const ModelFixture& model, const std::vector<int>& stages,
                         const std::vector<int>& worker_counts) {
  at::set_num_threads(1);
  const std::vector<Row> rows = UnevenRows(44);
  TinyJob job(model, rows);
  const PlainRun expected = TrainPlainly(model.Spec(), ReadWeights(job.model_dir()), rows, 20);
  EXPECT_GT(expected.norms[0], 0.5);
  EXPECT_LT(expected.losses.back(), expected.losses.front());
  for (const int stage : stages) {
    for (const int workers : worker_counts) {
      SCOPED_TRACE(Layout(stage, workers));
      const TrainRun run = job.Run(kConfig, "--steps 20 --no-shuffle" + Layout(stage, workers));
      EXPECT_THAT(run.Column(&StepMetrics::loss),
                  testing::Pointwise(testing::DoubleNear(1e-5), expected.losses));
      EXPECT_THAT(run.Column(&StepMetrics::grad_norm),
                  testing::Pointwise(testing::DoubleNear(1e-5), expected.norms));
      EXPECT_EQ(run.Column(&StepMetrics::tokens), expected.tokens);
      EXPECT_EQ(std::ssize(run.summary->peak_rss_bytes), workers);
      ExpectWeights(job.out(), expected.weights, 1e-5);
    }
  }
}

TEST(Train, Gpt2MatchesAPlainLoopAtEachStageOnOneToThreeWorkers) {
  ExpectPlainTraining(ModelFixture::Gpt2(), {0, 1, 2, 3}, {1, 2, 3});
}

TEST(Train, LlamaMatchesAPlainLoopAtEachStageOnOneToThreeWorkers) {
  ExpectPlainTraining(ModelFixture::Llama(), {0, 1, 2, 3}, {1, 2, 3});
}

TEST(Train, TheOtherKindOfHeadAndBiasesMatchAPlainLoop) {
  ModelFixture llama = ModelFixture::Llama();
  for (const char* key : {"tie_word_embeddings", "attention_bias", "mlp_bias"}) {
    llama.config[key] = "true";
  }
  ExpectPlainTraining(llama, {3}, {2});
  ModelFixture gpt2 = ModelFixture::Gpt2();
  gpt2.config["tie_word_embeddings"] = "false";
  ExpectPlainTraining(gpt2, {3}, {2});
}

ModelFixture WithDropout(ModelFixture model) {
  const bool gpt2 = model.Spec().architecture == "GPT2LMHeadModel";
  if (gpt2) model.config["embd_pdrop"] = model.config["resid_pdrop"] = "0.1";
  model.config[gpt2 ? "attn_pdrop" : "attention_dropout"] = "0.1";
  return model;
}

// Every one of `variants` ends with the same hash and losses, and that is returned.
std::string ExpectSameBits(TinyJob& job, const std::string& flags,
                           const std::vector<std::string>& variants) {
  std::optional<TrainRun> first;
  for (const std::string& variant : variants) {
    SCOPED_TRACE(flags + variant);
    const TrainRun run =
        job.Run(kConfig, absl::StrCat("--steps 5 --reproducible ", flags, variant));
    if (!first) first = run;
    EXPECT_LT(run.summary->skipped_steps, 3);
    EXPECT_EQ(run.summary->weights_hash, first->summary->weights_hash);
    EXPECT_EQ(run.Column(&StepMetrics::loss), first->Column(&StepMetrics::loss));
  }
  return first->summary->weights_hash;
}

std::vector<std::string> AllLayouts() {
  std::vector<std::string> layouts;
  for (const int stage : {0, 1, 2, 3}) {
    for (const int workers : {1, 2, 3}) layouts.push_back(Layout(stage, workers));
  }
  return layouts;
}

class Reproducible : public testing::TestWithParam<std::string> {};

TEST_P(Reproducible, HashDependsOnNeitherStageNorWorkersNorOffloadNorRecomputation) {
  const std::string offload = " --set zero_optimization.offload_optimizer.device=cpu";
  std::vector<std::string> variants = AllLayouts();
  variants.insert(
      variants.end(),
      {Layout(1, 2) + offload, Layout(2, 3) + offload + " --recompute",
       Layout(3, 2) + offload + " --set zero_optimization.offload_param.device=cpu",
       Layout(3, 2) + " --recompute --set activation_checkpointing.cpu_checkpointing=true"});
  const std::string flags = "--precision " + GetParam();
  TinyJob gpt2(WithDropout(ModelFixture::Gpt2()));
  const std::string hash = ExpectSameBits(gpt2, flags, variants);

  // With the rows in one order, a new seed changes only the dropout.
  EXPECT_NE(ExpectSameBits(gpt2, flags + " --no-shuffle", {Layout(0, 1)}),
            ExpectSameBits(gpt2, flags + " --no-shuffle --seed 1", {Layout(0, 1)}));

  TinyJob llama(WithDropout(ModelFixture::Llama()));
  EXPECT_NE(hash, ExpectSameBits(
                      llama, flags + " --from-scratch",
                      {Layout(0, 1), Layout(1, 3), Layout(2, 2) + " --recompute", Layout(3, 3)}));
}

INSTANTIATE_TEST_SUITE_P(Train, Reproducible, testing::Values("fp32", "bf16", "fp16"),
                         [](const auto& test) { return test.param; });

TEST(Train, WithFp8TheHashDependsOnNeitherStageNorWorkers) {
  std::vector<std::string> variants = AllLayouts();
  variants.push_back(Layout(3, 2) + " --recompute");
  TinyJob job(WithDropout(ModelFixture::Gpt2()));
  const std::string fp8 = "--precision bf16 --set fp8.enabled=true";
  const std::set<std::string> hashes = {
      ExpectSameBits(job, fp8, variants),
      ExpectSameBits(job, fp8 + " --set fp8.amax_compute_algo=most_recent", {Layout(0, 1)}),
      ExpectSameBits(job, fp8 + " --set fp8.amax_history_len=2", {Layout(0, 1)}),
      ExpectSameBits(job, "--precision bf16", {Layout(0, 1)})};
  EXPECT_EQ(hashes.size(), 4);
}

TEST(Train, Fp8StaysWithinOnePercentOfBf16AndSaysThatItIsEmulated) {
  TinyJob job(ModelFixture::Llama());
  const std::string flags = "--steps 50 --precision bf16";
  const at::Tensor bf16 =
      at::tensor(job.Run(kConfig, flags + Layout(2, 2)).Column(&StepMetrics::loss));
  EXPECT_LT(bf16[-1].item<double>(), 0.8 * bf16[0].item<double>());
  at::Tensor first;
  for (const int stage : {1, 2, 3}) {
    const TrainRun run = job.Run(kConfig, flags + " --set fp8.enabled=true" + Layout(stage, 2));
    const at::Tensor losses = at::tensor(run.Column(&StepMetrics::loss));
    if (!first.defined()) first = losses;
    EXPECT_TRUE(Near(losses, first, 1e-3));
    EXPECT_TRUE(Near(losses, bf16, 0.01));
    EXPECT_FALSE(losses.equal(bf16));
    EXPECT_THAT(run.output(), testing::HasSubstr("emulated"));
  }
}

// Whatever the input, token 1 costs a loss of 4 and token 2 a loss of 1.
ModelFixture FixedOdds() {
  ModelFixture model = ModelFixture::Llama();
  model.config["rms_norm_eps"] = "1e-12";
  model.fill = [](const ParameterSpec& parameter, std::span<float> values) {
    FillPseudoRandom(parameter, values);
    const std::string& name = parameter.name;
    if (name.ends_with("o_proj.weight") || name.ends_with("down_proj.weight")) {
      std::ranges::fill(values, 0);
    } else if (name == "model.embed_tokens.weight" || name == "model.norm.weight") {
      std::ranges::fill(values, 1);
    } else if (name == "lm_head.weight") {
      const int64_t width = parameter.shape[1];
      const double others = (1 - std::exp(-4) - std::exp(-1)) / (parameter.shape[0] - 2);
      std::ranges::fill(values, std::log(others) / width);
      std::ranges::fill(values.subspan(width, width), -4.0 / width);
      std::ranges::fill(values.subspan(2 * width, width), -1.0 / width);
    }
  };
  return model;
}

TEST(Train, EveryTargetCountsTheSameHoweverTheBatchIsSplit) {
  const Row a{std::vector<int64_t>(3, 1), std::vector<int64_t>(3, 1)};
  const Row b{std::vector<int64_t>(9, 2), std::vector<int64_t>(9, 2)};
  const Row empty{std::vector<int64_t>(5, 3), std::vector<int64_t>(5, -100)};
  const std::string config = R"("optimizer": {"type": "SGD", "params": {"lr": 1}})";
  std::optional<NamedWeights> first;
  for (const std::vector<Row>& rows : {std::vector{a, b}, {a, empty, b}}) {
    TinyJob job(FixedOdds(), rows);
    for (const auto& [micro, workers] : {std::pair<size_t, int>(rows.size(), 1), {1, 1}, {1, 2}}) {
      const TrainRun run =
          job.Run(config, absl::StrCat("--steps 1 --batch-size ", rows.size(),
                                       " --micro-batch-size ", micro, Layout(2, workers)));
      EXPECT_NEAR(run.metrics.at(0).loss, 1.6, 1e-6);
      EXPECT_GT(run.metrics.at(0).grad_norm, 0.1);
      if (!first) first = ReadWeights(job.out() / "model");
      ExpectWeights(job.out(), *first, 1e-6);
    }
  }
}

TEST(Train, AStepWithNoTargetChangesNothing) {
  const Row real = UnevenRows(1)[0];
  const Row empty{{3, 4}, {-100, -100}};
  const std::string config = R"("train_batch_size": 1, "optimizer": {"type": "AdamW"})";
  TinyJob plain(ModelFixture::Gpt2(), {real, real});
  TinyJob with_gap(ModelFixture::Gpt2(), {real, empty, real});
  const TrainRun run = with_gap.Run(config, "--epochs 1 --no-shuffle" + Layout(3, 1));
  EXPECT_EQ(run.Column(&StepMetrics::skipped), (std::vector{false, true, false}));
  EXPECT_EQ(run.summary->weights_hash,
            plain.Run(config, "--epochs 1 --no-shuffle" + Layout(3, 1)).summary->weights_hash);
}

TEST(Train, TheLastStepOfAnEpochMayBeShort) {
  const std::vector<Row> rows = UnevenRows(kBatch + 1);
  TinyJob job(ModelFixture::Llama(), rows);
  const TrainRun run = job.Run(kConfig, "--epochs 1 --no-shuffle" + Layout(3, 2));
  ASSERT_EQ(run.metrics.size(), 2);
  EXPECT_EQ(run.metrics[1].tokens, std::ssize(rows.back().ids));
  EXPECT_FALSE(run.metrics[1].skipped);
}

}  // namespace
}  // namespace zerod
