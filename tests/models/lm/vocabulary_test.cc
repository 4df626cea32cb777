#include "models/lm/vocabulary.h"

#include <ATen/ATen.h>

#include "models/lm/random_weights.h"
#include "tests/engine/support/ranks.h"
#include "zerod/engine.h"

namespace zerod {
namespace {

TEST(Vocabulary, ChunksGiveTheLossAndGradientsOfTheWholeLogits) {
  RunOnRanks(1, [](const World& world) {
    at::manual_seed(1);
    const at::Tensor ids = at::randint(5, {3, 7}, at::kLong);
    const at::Tensor some = at::randint(37, {3, 7}, at::kLong).masked_fill_(ids == 1, -100);
    for (const at::Tensor& targets : {some, at::full_like(some, -100)}) {
      const at::Tensor weight = at::randn({37, 8}).requires_grad_();
      const at::Tensor logits =
          at::embedding(weight, ids, /*padding_idx=*/2).tanh().matmul(weight.t());
      const at::Tensor expected =
          at::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(), {}, at::Reduction::Sum);
      expected.backward();

      for (const auto& [rows_in_chunk, alignment] :
           {std::pair<int64_t, int64_t>(1, 1), {4, 1}, {100, 1}, {9, 8}, {100, 64}}) {
        const auto table = std::make_shared<Vocabulary>(37, 8, 2);
        table->chunking = {37 * rows_in_chunk, alignment};
        const at::Tensor parameter = table->parameters()[0];
        parameter.data().copy_(weight);
        const auto loss = [&] { return table->NextTokenLoss(table->forward(ids).tanh(), targets); };

        const at::Tensor late = loss();
        late.backward();
        EXPECT_TRUE(Near(late, expected, 1e-6));
        EXPECT_TRUE(Near(parameter.grad(), weight.grad(), 1e-5));

        Engine engine(table, world, R"({"optimizer": {"type": "SGD"}})");
        engine.Backward(engine.Run(loss));
        EXPECT_TRUE(Near(engine.GetGradient(parameter), weight.grad(), 1e-5));
        const torch::NoGradGuard no_grad;
        EXPECT_TRUE(Near(loss(), expected, 1e-6));
      }
    }
  });
}

// On a GPU either would be a failed assertion in a kernel, which ends the process's use of it.
TEST(Vocabulary, RefusesAnIdOrATargetThatIsNotInTheTable) {
  Vocabulary table(37, 8);
  const auto one = [](int64_t id) { return at::full(1, id, at::kLong); };
  EXPECT_TRUE(Throws([&] { table.forward(one(37)); }, {"id 37 is not one of the table's 37"}));
  EXPECT_TRUE(Throws([&] { table.forward(one(-1)); }, {"id -1"}));
  EXPECT_TRUE(Throws([&] { table.NextTokenLoss(at::ones({1, 8}), one(37)); }, {"target 37"}));
}

TEST(RandomWeights, DependOnSeedAndNameButNotOnTheRangeAskedFor) {
  RunOnRanks(1, [](const World&) {
    const ModelSpec spec = *ParseModelSpec(
        R"({"model_type": "llama", "vocab_size": 3000, "hidden_size": 64, "pad_token_id": 1500,
            "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8})");
    const auto draw = [&](uint64_t seed, const char* name, int64_t offset, int64_t count) {
      at::Tensor out = at::empty(count);
      RandomWeights(spec, seed)(name, offset, out);
      return out;
    };
    const at::Tensor whole = draw(1, "model.embed_tokens.weight", 0, 192000);
    EXPECT_NEAR(whole.std().item<double>(), 0.02, 2e-4);
    EXPECT_EQ(whole.view({3000, 64})[1500].count_nonzero().item<int64_t>(), 0);
    EXPECT_TRUE(
        Near(draw(1, "model.embed_tokens.weight", 60001, 80000), whole.narrow(0, 60001, 80000), 0));
    EXPECT_FALSE(draw(2, "model.embed_tokens.weight", 0, 9).equal(whole.narrow(0, 0, 9)));
    EXPECT_FALSE(draw(1, "lm_head.weight", 0, 9).equal(whole.narrow(0, 0, 9)));
    EXPECT_TRUE(Near(draw(1, "model.norm.weight", 0, 64), at::ones(64), 0));
  });
}

}  // namespace
}  // namespace zerod
