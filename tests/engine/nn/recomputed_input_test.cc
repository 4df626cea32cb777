#include "engine/nn/recomputed_input.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <vector>

#include "tests/engine/support/ranks.h"

namespace zerod {
namespace {

TEST(RecomputedInput, HoldsNoMemoryUntilBackwardAndGivesTheSameGradients) {
  RunProcesses(1, [](int) {
    LinearImpl first(torch::nn::LinearOptions(8, 3));
    LinearImpl second(torch::nn::LinearOptions(8, 3));
    const at::Tensor x = at::randn({5, 8}).requires_grad_();
    const std::vector<at::Tensor> leaves = {x, first.weight, second.weight};
    const at::Tensor plain = x.tanh();  // Saves its own output too.
    const std::vector<at::Tensor> expected =
        torch::autograd::grad({(first.forward(plain) * second.forward(plain)).sum()}, leaves);

    std::vector<at::Tensor> made;
    const std::vector<at::Tensor> outputs =
        ApplyToRecomputed([&] { return made.emplace_back(x.tanh()); }, {&first, &second});
    EXPECT_EQ(made[0].storage().data(), nullptr);
    const at::Tensor loss = (outputs[0] * outputs[1]).sum();
    for (int pass = 0; pass < 2; ++pass) {
      const std::vector<at::Tensor> actual =
          torch::autograd::grad({loss}, leaves, {}, /*retain_graph=*/true);
      for (size_t i = 0; i < leaves.size(); ++i) EXPECT_TRUE(actual[i].equal(expected[i])) << i;
    }
    EXPECT_EQ(made.size(), 2);
  });
}

TEST(RecomputedInput, IsNotRecomputedForAFrozenLayer) {
  RunProcesses(1, [](int) {
    LinearImpl layer(torch::nn::LinearOptions(8, 3));
    layer.weight.requires_grad_(false);
    const at::Tensor x = at::randn({5, 8}).requires_grad_();
    int runs = 0;
    ApplyToRecomputed([&] { return x * ++runs; }, {&layer})[0].sum().backward();
    EXPECT_EQ(runs, 1);
    EXPECT_TRUE(Near(x.grad()[0], layer.weight.sum(0), 1e-6));
  });
}

}  // namespace
}  // namespace zerod
