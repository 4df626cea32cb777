// The built-in models on micro-batches of several examples, against the plain model on each alone.

#include <ATen/ATen.h>

#include "data/token_cache_writer.h"
#include "models/lm/causal_lm.h"
#include "tests/engine/support/ranks.h"
#include "tests/worker/rank/plain_model.h"
#include "tests/worker/rank/tiny_job.h"
#include "worker/rank/trainer/micro_batch.h"

namespace zerod {
namespace {

// Four examples to a row.
TokenCache Pack(const std::vector<Row>& examples, const std::filesystem::path& file) {
  TokenCacheWriter writer = TokenCacheWriter::Create(file).value();
  for (size_t first = 0; first < examples.size(); first += 4) {
    std::vector<int32_t> ids, labels, starts;
    for (const Row& example : std::span(examples).subspan(first, 4)) {
      starts.push_back(static_cast<int32_t>(ids.size()));
      ids.insert(ids.end(), example.ids.begin(), example.ids.end());
      labels.insert(labels.end(), example.labels.begin(), example.labels.end());
      labels[starts.back()] = kNoTarget;
    }
    EXPECT_EQ(writer.Add({ids, labels, starts}), absl::OkStatus());
  }
  EXPECT_EQ(writer.Finish(), absl::OkStatus());
  return TokenCache::Open(file).value();
}

void ExpectPackedAsApart(const ModelFixture& fixture) {
  const TempDir dir;
  const ModelSpec spec = fixture.Spec();
  const NamedWeights weights = ReadWeights(fixture.Write(dir / "model"));
  std::vector<Row> examples = UnevenRows(8);
  examples[1] = {{7}, {7}};
  examples[4] = examples[3];  // Neighbours of one length take another path.
  std::ranges::reverse(examples[4].ids);

  at::Tensor expected = at::zeros({});
  for (const Row& row : examples) {
    expected = expected + at::cross_entropy_loss(
                              PlainLogits(spec, weights, at::tensor(row.ids)).slice(0, 0, -1),
                              at::tensor(row.labels).slice(0, 1), {}, at::Reduction::Sum);
  }
  expected.backward();

  const MicroBatch batch = MakeMicroBatch(Pack(examples, dir / "rows"), std::vector<int64_t>{0, 1});
  for (const bool recompute : {false, true}) {
    const std::shared_ptr<CausalLm> model =
        std::make_shared<CausalLm>(spec, ModelOptions{.recompute = recompute});
    ASSERT_EQ(model->parameters().size(), weights.size());
    for (const auto& item : model->named_parameters()) {
      item.value().detach().copy_(weights.at(item.key()).detach());
    }
    const at::Tensor loss = model->forward(batch.ids, batch.targets, batch.examples);
    loss.backward();
    EXPECT_TRUE(Near(loss, expected, 1e-6));
    for (const auto& item : model->named_parameters()) {
      EXPECT_TRUE(Near(item.value().grad(), weights.at(item.key()).grad(), 1e-5)) << item.key();
    }
  }
}

// In a process of its own, since one that has run a backward cannot fork ranks.
void InChild(const ModelFixture& fixture) {
  RunOnGloo(1, [&](const World&) { ExpectPackedAsApart(fixture); });
}

ModelFixture Variant(const std::string& type, const std::map<std::string, std::string>& options) {
  ModelFixture model = ModelFixture::Llama();
  model.config.erase("architectures");
  model.config["model_type"] = '"' + type + '"';
  for (const auto& [key, value] : options) model.config[key] = value;
  return model;
}

TEST(PackedExamples, InGpt2HaveTheLossAndGradientsOfEachAlone) { InChild(ModelFixture::Gpt2()); }

TEST(PackedExamples, InLlamaWithScaledRopeDoToo) {
  InChild(Variant("llama", {{"rope_scaling", R"({"type": "yarn", "factor": 4})"}}));
}

TEST(PackedExamples, InMistralDoTooAtAnyWindow) {
  for (const char* window : {"1", "4", "15", "64"}) {
    SCOPED_TRACE(window);
    InChild(Variant("mistral", {{"sliding_window", window}}));
  }
}

TEST(PackedExamples, InQwenDoToo) {
  InChild(Variant(
      "qwen2",
      {{"use_sliding_window", "true"}, {"sliding_window", "3"}, {"max_window_layers", "1"}}));
  InChild(Variant("qwen3", {{"head_dim", "12"}}));
}

}  // namespace
}  // namespace zerod
