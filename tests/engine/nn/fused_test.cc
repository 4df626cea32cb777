// The fused layers, against LibTorch's plain operations in doubles.

#include "engine/nn/fused.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <functional>
#include <vector>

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
    ExpectLike([](const Tensors& t) { return fused::Normalize(t[0], {}, t[1], t[2], 0.1).output; },
               [&](const Tensors& t) { return at::layer_norm(t[0], width, t[1], t[2], 0.1); },
               {x, at::randn(width), at::randn(width)});
    ExpectLike([](const Tensors& t) { return fused::Normalize(t[0], {}, t[1], {}, 0.1).output; },
               [&](const Tensors& t) { return at::rms_norm(t[0], width, t[1], 0.1); },
               {x, at::randn(width)});
  });
}

TEST(Fused, ActivationsMatchThePlainOnes) {
  ForEachShape([](const at::Tensor& x) {
    x.view(-1)[0] = -300;
    x.view(-1)[1] = 300;
    ExpectLike([](const Tensors& t) { return fused::Activate(kernels::kGeluTanh, false, t[0]); },
               [](const Tensors& t) { return at::gelu(t[0], "tanh"); }, {x});
    ExpectLike(
        [](const Tensors& t) { return fused::Activate(kernels::kSilu, true, at::cat(t, 1)); },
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

// `kept` multiplies the weights, and is [heads, queries, keys].
at::Tensor PlainAttention(const Tensors& t, const kernels::AttentionSettings& settings,
                          const at::Tensor& kept) {
  const at::Tensor example = at::repeat_interleave(at::tensor(settings.lengths));
  const at::Tensor seen = (example == example.unsqueeze(1))
                              .tril()
                              .triu(settings.window == 0 ? -example.size(0) : 1 - settings.window);
  const auto heads = [&](int i) {
    return t[i].repeat_interleave(t[0].size(1) / t[i].size(1), 1).transpose(0, 1);
  };
  const at::Tensor scores = heads(0).matmul(heads(1).mT()) * settings.scale;
  return (scores.masked_fill(~seen, -INFINITY).softmax(-1) * kept).matmul(heads(2)).transpose(0, 1);
}

// With equal scores and each token's own unit vector as its value, the output is the weights.
at::Tensor KeptByDropout(const kernels::AttentionSettings& settings, int64_t tokens,
                         int64_t heads) {
  const at::Tensor zeros = at::zeros({tokens, heads, tokens});
  const at::Tensor units = at::eye(tokens).unsqueeze(1);
  return fused::Attend({zeros, zeros.narrow(1, 0, 1), units}, settings).transpose(0, 1) > 0;
}

TEST(Fused, AttentionMatchesThePlainOneWithFewerKeysAWindowAndDropout) {
  RunProcesses(1, [](int) {
    at::manual_seed(1);
    for (const auto& [window, dropout] : {std::pair(0, 0.0), {1, 0.0}, {0, 0.25}, {41, 0.25}}) {
      const kernels::AttentionSettings settings{{200, 1, 37}, window, 0.3, dropout, 5};
      const at::Tensor kept = KeptByDropout(settings, 238, 6).to(at::kDouble) / (1 - dropout);
      ExpectLike([&](const Tensors& t) { return fused::Attend({t[0], t[1], t[2]}, settings); },
                 [&](const Tensors& t) { return PlainAttention(t, settings, kept); },
                 {at::randn({238, 6, 10}), at::randn({238, 2, 10}), at::randn({238, 2, 10})});
    }
  });
}

TEST(Fused, AttentionDropsEachWeightByItself) {
  RunProcesses(1, [](int) {
    const auto kept = [](int64_t seed, double dropout = 0.25) {
      // The corner that every one of these queries sees.
      return KeptByDropout({{400}, 0, 1, dropout, seed}, 400, 2).slice(1, 200).slice(2, 0, 200);
    };
    const auto share = [](const at::Tensor& flags) {
      return flags.to(at::kDouble).mean().item<double>();
    };
    const at::Tensor first = kept(1);
    EXPECT_NEAR(share(first), 0.75, 0.007);
    for (const at::Tensor& other : {kept(2), first.flip(0), first.roll(1, 1), first.roll(1, 2)}) {
      EXPECT_NEAR(share(first & other), 0.75 * 0.75, 0.01);
    }
    EXPECT_EQ(share(kept(1, 1)), 0);
  });
}

TEST(Fused, AnInputThatIsNotFiniteStaysSo) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    const at::Tensor x = at::tensor({1.0f, bad, 2.0f});
    for (const Layer& layer : std::vector<Layer>{
             [](const Tensors& t) { return fused::Activate(kernels::kGeluTanh, false, t[0]); },
             [](const Tensors& t) { return fused::Activate(kernels::kSilu, false, t[0]); },
             [](const Tensors& t) {
               return fused::Normalize(t[0], {}, at::ones(3), {}, 0.1).output;
             }}) {
      for (const at::Tensor& result : Differentiate(layer, {x}, at::ones(3), at::kFloat)) {
        EXPECT_FALSE(std::isfinite(result[1].item<float>())) << bad;
      }
    }
  }
}

}  // namespace
}  // namespace zerod
