#include "engine/nn/recomputed_input.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <vector>

#include "engine/nn/fused.h"
#include "tests/engine/support/ranks.h"
#include "tests/engine/support/training.h"

namespace zerod {
namespace {

TEST(RecomputedInput, HoldsNoMemoryUntilBackwardAndGivesTheSameGradients) {
  RunProcesses(1, [](int) {
    LinearImpl first(torch::nn::LinearOptions(8, 3));
    LinearImpl second(torch::nn::LinearOptions(8, 3));
    const at::Tensor x = at::randn({5, 8}).requires_grad_();
    const std::vector<at::Tensor> leaves = {x, first.weight, second.weight};
    const auto loss_of = [&](const at::Tensor& input) {
      return (first.forward(input) * second.forward(input)).sum();
    };
    const std::vector<at::Tensor> expected = torch::autograd::grad({loss_of(x.sin())}, leaves);

    const at::Tensor input = x.sin();
    const at::Tensor loss = loss_of(input);
    int runs = 0;
    Forget(input, [&] { return ++runs, x.sin(); });
    EXPECT_EQ(input.storage().data(), nullptr);
    for (int pass = 0; pass < 2; ++pass) {
      const std::vector<at::Tensor> actual =
          torch::autograd::grad({loss}, leaves, {}, /*retain_graph=*/true);
      for (size_t i = 0; i < leaves.size(); ++i) EXPECT_TRUE(actual[i].equal(expected[i])) << i;
    }
    EXPECT_EQ(runs, 1);
  });
}

TEST(RecomputedInput, IsNotRecomputedForAFrozenLayer) {
  RunProcesses(1, [](int) {
    LinearImpl layer(torch::nn::LinearOptions(8, 3));
    layer.weight.requires_grad_(false);
    const at::Tensor x = at::randn({5, 8}).requires_grad_();
    const at::Tensor input = x * 1;
    const at::Tensor loss = layer.forward(input).sum();
    Forget(input, []() -> at::Tensor { throw std::logic_error("it was recomputed"); });
    loss.backward();
    EXPECT_TRUE(Near(x.grad()[0], layer.weight.sum(0), 1e-6));
  });
}

struct Activated : Model {
  at::Tensor forward(const at::Tensor& x, int64_t) override {
    const at::Tensor wide = up(x);
    const auto activate = [wide] { return fused::Activate(kernels::kSilu, /*gated=*/true, wide); };
    const at::Tensor input = activate();
    at::Tensor output = down(input);
    Forget(input, [this, activate] { return ++runs, activate(); }, /*comes_back=*/true);
    return output;
  }

  Linear up = register_module("up", Linear(kWidth, 2 * kWidth));
  Linear down = register_module("down", Linear(kWidth, kWidth));
  int runs = 0;
};

TEST(RecomputedInput, ComesBackFromTheActivationsBackwardUnderAnEngine) {
  RunOnRanks(1, [](const World& world) {
    const auto model = std::dynamic_pointer_cast<Activated>(Maker<Activated>()());
    Engine<Model> engine(model, world, Settings{.stage = 3}.Json());
    ExpectSame(Train(engine, 2), TrainPlainly(Maker<Activated>(), {}, 2), 1e-5);
    EXPECT_EQ(model->runs, 0);
  });
}

}  // namespace
}  // namespace zerod
