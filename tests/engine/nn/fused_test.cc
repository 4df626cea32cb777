// The fused layers and the products, against LibTorch's plain operations in doubles.

#include "engine/nn/fused.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <functional>
#include <vector>

#include "engine/kernels/products.h"
#include "tests/engine/support/ranks.h"

namespace zerod {
namespace {

using Tensors = std::vector<at::Tensor>;
using Layer = std::function<at::Tensor(const Tensors&)>;

// A 16-bit result may be off by one rounding.
const std::pair<at::ScalarType, double> kTolerances[] = {
    {at::kFloat, 2e-5}, {at::kBFloat16, 0x1p-8 + 2e-5}, {at::kHalf, 0x1p-11 + 2e-5}};
const std::vector<int64_t> kShapes[] = {{1, 2}, {3, 14}, {70, 64}, {131, 1002}};

// The output, and then each input's gradient.
Tensors Differentiate(const Layer& layer, Tensors inputs, const at::Tensor& seed,
                      at::ScalarType type) {
  for (at::Tensor& input : inputs) input = input.to(type).detach().requires_grad_();
  const at::Tensor output = layer(inputs);
  Tensors results = torch::autograd::grad({output}, inputs, {seed.to(type)});
  results.insert(results.begin(), output);
  return results;
}

// The first input has the output's shape.
void ExpectLike(const Layer& layer, const Layer& reference, const Tensors& inputs) {
  for (const auto& [type, tolerance] : kTolerances) {
    SCOPED_TRACE(testing::Message() << type << inputs[0].sizes());
    Tensors rounded;
    for (const at::Tensor& input : inputs) rounded.push_back(input.to(type));
    const at::Tensor seed = at::randn_like(rounded[0]);
    const Tensors expected = Differentiate(reference, rounded, seed, at::kDouble);
    at::set_num_threads(1);
    const Tensors actual = Differentiate(layer, rounded, seed, type);
    at::set_num_threads(3);
    const Tensors threaded = Differentiate(layer, rounded, seed, type);
    at::set_num_threads(1);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(Near(actual[i], expected[i], tolerance)) << "result " << i;
      EXPECT_TRUE(threaded[i].equal(actual[i])) << "result " << i;
    }
  }
}

void ForEachShape(const std::function<void(const at::Tensor&)>& body) {
  RunProcesses(1, [&](int) {
    at::manual_seed(1);
    for (const std::vector<int64_t>& shape : kShapes) body(at::randn(shape) * 3 + 1);
  });
}

TEST(Fused, NormsMatchThePlainOnes) {
  ForEachShape([](const at::Tensor& x) {
    const int64_t width = x.size(1);
    ExpectLike([](const Tensors& t) { return fused::Normalize(t[0], t[1], t[2], 0.1); },
               [&](const Tensors& t) { return at::layer_norm(t[0], width, t[1], t[2], 0.1); },
               {x, at::randn(width), at::randn(width)});
    ExpectLike([](const Tensors& t) { return fused::Normalize(t[0], t[1], {}, 0.1); },
               [&](const Tensors& t) { return at::rms_norm(t[0], width, t[1], 0.1); },
               {x, at::randn(width)});
  });
}

TEST(Fused, ActivationsMatchThePlainOnes) {
  ForEachShape([](const at::Tensor& x) {
    x.view(-1)[0] = -300;
    x.view(-1)[1] = 300;
    ExpectLike([](const Tensors& t) { return fused::Activate(kernels::kGeluTanh, t[0], {}); },
               [](const Tensors& t) { return at::gelu(t[0], "tanh"); }, {x});
    ExpectLike([](const Tensors& t) { return fused::Activate(kernels::kSilu, t[0], t[1]); },
               [](const Tensors& t) { return at::silu(t[0]) * t[1]; }, {x, at::randn_like(x)});
  });
}

TEST(Fused, RotationIsMultiplicationByAComplexNumber) {
  ForEachShape([](const at::Tensor& cos_sin) {
    const auto complex = [](const at::Tensor& halves) {
      const Tensors parts = halves.to(at::kDouble).chunk(2, -1);
      return at::complex(parts[0], parts[1]);
    };
    ExpectLike([&](const Tensors& t) { return fused::Rotate(t[0], cos_sin); },
               [&](const Tensors& t) {
                 const at::Tensor turned = complex(t[0]) * complex(cos_sin).unsqueeze(1);
                 return at::cat({at::real(turned), at::imag(turned)}, -1);
               },
               {at::randn({cos_sin.size(0), 3, cos_sin.size(1)})});
  });
}

TEST(Fused, WidenedAttentionMatchesThePlainOneWithFewerKeysAndAMask) {
  RunProcesses(1, [](int) {
    at::manual_seed(1);
    const at::Tensor causal = at::ones({37, 37}, at::kBool).tril();
    for (const std::optional<at::Tensor>& mask : {{}, std::optional(causal.triu(-5))}) {
      const auto heads = [](int64_t count) {
        return at::randn({2, 37, count, 8}).transpose(1, 2).to(at::kHalf);
      };
      const Tensors inputs = {heads(6), heads(2), heads(2)};
      const at::Tensor seed = heads(6);
      const Tensors expected = Differentiate(
          [&](const Tensors& t) {
            const at::Tensor scores = t[0].matmul(t[1].repeat_interleave(3, 1).mT()) * 0.3;
            return scores.masked_fill(~mask.value_or(causal), -INFINITY)
                .softmax(-1)
                .matmul(t[2].repeat_interleave(3, 1));
          },
          inputs, seed, at::kDouble);
      const Tensors actual = Differentiate(
          [&](const Tensors& t) { return fused::WidenedAttention(t[0], t[1], t[2], mask, 0.3); },
          inputs, seed, at::kHalf);
      // Backward reads the rounded output, so there is more than one rounding.
      for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(Near(actual[i], expected[i], 0x1p-9));
    }
  });
}

TEST(Fused, AnInputThatIsNotFiniteStaysSo) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    const at::Tensor x = at::tensor({1.0f, bad, 2.0f});
    for (const Layer& layer : std::vector<Layer>{
             [](const Tensors& t) { return fused::Activate(kernels::kGeluTanh, t[0], {}); },
             [](const Tensors& t) { return fused::Activate(kernels::kSilu, t[0], {}); },
             [](const Tensors& t) { return fused::Normalize(t[0], at::ones(3), {}, 0.1); }}) {
      for (const at::Tensor& result : Differentiate(layer, {x}, at::ones(3), at::kFloat)) {
        EXPECT_FALSE(std::isfinite(result[1].item<float>())) << bad;
      }
    }
  }
}

TEST(Products, AreRoundedOnceInEveryLayoutAndAcrossTiles) {
  RunProcesses(1, [](int) {
    at::manual_seed(1);
    const at::NoGradGuard no_grad;
    for (const auto& [type, tolerance] : kTolerances) {
      for (const auto& [m, k, n] :
           {std::array{1030, 5, 3}, {3, 2100, 5}, {5, 3, 1030}, {2, 0, 2}}) {
        const at::Tensor left = (at::randn({k, m}) / 8).to(type).t();
        const at::Tensor right = at::randn({k, n}).to(type);
        const at::Tensor bias = at::randn(n).to(type);
        if (type != at::kFloat && !kernels::ShouldWiden(left)) continue;
        const at::Tensor exact = at::mm(left.to(at::kDouble), right.to(at::kDouble));
        EXPECT_TRUE(Near(kernels::Multiply(left, right), exact, tolerance));
        EXPECT_TRUE(Near(kernels::Multiply(left, right, bias), exact + bias, tolerance));
        const at::Tensor out = at::full({m, n}, NAN, type);
        kernels::MultiplyInto(out, left, right, /*add=*/false);
        EXPECT_TRUE(Near(out, exact, tolerance));
        kernels::MultiplyInto(out.fill_(2), left, right, /*add=*/true);
        EXPECT_TRUE(Near(out, exact + 2, tolerance));
      }
    }
  });
}

}  // namespace
}  // namespace zerod
