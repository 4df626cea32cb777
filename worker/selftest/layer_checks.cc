// The layers that have kernels of their own, forward and backward.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "engine/kernels/products.h"
#include "engine/kernels/sigmoid_unit.h"
#include "engine/nn/fused.h"
#include "models/lm/layers.h"
#include "worker/selftest/check.h"
#include "zerod/fp8.h"

namespace zerod::selftest {
namespace {

using Tensors = std::vector<at::Tensor>;
using Layer = std::function<at::Tensor(const Tensors&)>;

// The output, and then each input's gradient.
Tensors Differentiate(const Layer& layer, Tensors inputs, const at::Tensor& output_gradient,
                      const at::TensorOptions& where) {
  for (at::Tensor& input : inputs) input = input.to(where).detach().requires_grad_();
  const at::Tensor output = layer(inputs);
  Tensors results =
      torch::autograd::grad({output}, inputs, {output_gradient.to(where).view_as(output)});
  results.insert(results.begin(), output);
  return results;
}

class Comparer {
 public:
  Comparer(at::Device device, Findings& findings) : device_(device), findings_(findings) {}

  // In each type.
  void Compare(const Layer& layer, const Layer& reference, const Tensors& inputs,
               double roundings = 1) const {
    for (const at::ScalarType type : kTypes) {
      findings_.SetCase(c10::str(TypeName(type), " ", inputs[0].sizes()));
      Tensors rounded = inputs;
      for (at::Tensor& input : rounded) input = input.to(type);
      const at::Tensor gradient = at::randn(reference(inputs).sizes()).to(type);
      const Tensors expected = Differentiate(reference, rounded, gradient, at::kDouble);
      const Tensors actual =
          Differentiate(layer, rounded, gradient, at::device(device_).dtype(type));
      for (size_t i = 0; i < actual.size(); ++i) {
        findings_.Near(i == 0 ? "the output" : c10::str("the gradient of input ", i - 1), actual[i],
                       expected[i], Roundings(roundings, type));
      }
    }
  }

  void LayerNorm() const {
    for (const auto& [rows, width] : Shapes()) {
      Compare([](const Tensors& t) { return fused::Normalize(t[0], {}, t[1], t[2], 0.1).output; },
              [](const Tensors& t) { return at::layer_norm(t[0], t[0].size(1), t[1], t[2], 0.1); },
              {at::randn({rows, width}) * 3 + 1, at::randn(width), at::randn(width)});
    }
  }

  void RmsNorm() const {
    for (const auto& [rows, width] : Shapes()) {
      // Small whole numbers, whose sum is exact.
      const auto whole = [&] { return at::randint(-9, 10, {rows, width}, at::kFloat); };
      const double offset = rows % 2 == 0 ? 0 : 1;  // As in Gemma.
      Compare(
          [offset](const Tensors& t) {
            const auto [output, sum] = fused::Normalize(t[0], t[2], t[1], {}, 0.1, offset);
            return at::cat({output, sum});
          },
          [offset](const Tensors& t) {
            const at::Tensor sum = t[0] + t[2];
            return at::cat(
                {(t[1] + offset) * sum / (sum.square().mean(1, true) + 0.1).sqrt(), sum});
          },
          {whole(), at::randn(width), whole()});
    }
  }

  void Gelu() const {
    for (const auto& [rows, width] : Shapes()) {
      Compare([](const Tensors& t) { return fused::Activate(kernels::kGeluTanh, false, t[0]); },
              [](const Tensors& t) { return at::gelu(t[0], "tanh"); },
              {at::randn({rows, width}) * 3});
    }
  }

  void GatedSilu() const {
    for (const auto& [rows, width] : Shapes()) {
      Compare([](const Tensors& t) { return fused::Activate(kernels::kSilu, true, at::cat(t, 1)); },
              [](const Tensors& t) { return at::silu(t[0]) * t[1]; },
              {at::randn({rows, width}) * 3, at::randn({rows, width})});
    }
  }

  void Rope() const {
    for (const int64_t width : {6, 64, 130}) {
      const at::Tensor angles = at::randn({131, width / 2});
      const at::Tensor cos_sin = at::cat({angles.cos(), angles.sin()}, 1).to(device_);
      const at::Tensor cos = angles.cos().unsqueeze(1);
      const at::Tensor sin = angles.sin().unsqueeze(1);
      const auto rotate = [&](const at::Tensor& heads) {
        const Tensors half = heads.chunk(2, -1);
        return at::cat({half[0] * cos - half[1] * sin, half[1] * cos + half[0] * sin}, -1);
      };
      Compare([&](const Tensors& t) { return fused::Rotate(t[0], cos_sin); },
              [&](const Tensors& t) { return rotate(t[0]); }, {at::randn({131, 3, width})});
      Compare(
          [&](const Tensors& t) {
            const auto [queries, keys, values] = fused::SplitAndRotate(at::cat(t, 1), 1, cos_sin);
            return at::cat({queries, keys, values}, 1);
          },
          [&](const Tensors& t) { return at::cat({rotate(t[0]), t[1]}, 1); },
          {at::randn({131, 3, width}), at::randn({131, 1, width})});
    }
  }

  void Attention(const Examples& examples, int64_t key_heads, int64_t window) const {
    constexpr int64_t kHeads = 4;
    constexpr int64_t kWidth = 64;
    const AttentionOptions options{.scale = 0.1, .window = window};
    const at::Tensor example = at::repeat_interleave(at::tensor(examples.lengths));
    const int64_t tokens = example.size(0);
    const at::Tensor unseen = (example == example.unsqueeze(1))
                                  .tril_()
                                  .triu_(window == 0 ? -tokens : 1 - window)
                                  .logical_not_();
    const auto plain = [&](const Tensors& t) {
      const auto by_head = [](const at::Tensor& x) {
        return x.repeat_interleave(kHeads / x.size(1), 1).transpose(0, 1);
      };
      const at::Tensor scores = by_head(t[0]).matmul(by_head(t[1]).mT()) * options.scale;
      const at::Tensor weights = scores.masked_fill(unseen, -INFINITY).softmax(-1);
      return weights.matmul(by_head(t[2])).transpose(0, 1).flatten(1);
    };
    // The weights, the output and their gradients are all rounded on the way.
    // Its inputs lie side by side, as a block's do.
    Compare(
        [&](const Tensors& t) {
          const Tensors parts = at::cat(t, 1).split_with_sizes({kHeads, key_heads, key_heads}, 1);
          return CausalAttention(parts[0], parts[1], parts[2], examples, options);
        },
        plain,
        {at::randn({tokens, kHeads, kWidth}), at::randn({tokens, key_heads, kWidth}),
         at::randn({tokens, key_heads, kWidth})},
        8);
  }

  // Small whole numbers, whose products and sums are exact in any order and any type.
  void Products() const {
    const at::NoGradGuard no_grad;
    for (const at::ScalarType type : kTypes) {
      for (const int64_t size : {3, 64, 131}) {
        findings_.SetCase(c10::str(TypeName(type), ", ", size, " rows"));
        const at::Tensor left = at::randint(-1, 2, {size, 2 * size}, at::kDouble);
        const at::Tensor right = at::randint(-1, 2, {3 * size, 2 * size}, at::kDouble).t();
        const at::Tensor bias = at::randint(-9, 9, {3 * size}, at::kDouble);
        const auto put = [&](const at::Tensor& x) { return x.to(device_, type); };
        const at::Tensor out = kernels::Multiply(put(left), put(right), put(bias));
        findings_.Equal("the product", out, left.mm(right) + bias);
        kernels::MultiplyInto(out, put(left), put(right), /*add=*/true);
        findings_.Equal("the sum", out, 2 * left.mm(right) + bias);
      }
    }
  }

  // Eighths up to 7/8 are scaled by a power of two, and are then numbers of both FP8 types.
  void Fp8Layer() const {
    const auto draw = [](int64_t rows, int64_t columns) {
      return at::randint(-7, 8, {rows, columns}, at::kFloat) / 8;
    };
    for (const int64_t rows : {64, 37}) {
      findings_.SetCase(c10::str(rows, " rows, ", Fp8IsNative(device_) ? "native" : "emulated"));
      const Tensors inputs = {draw(rows, 48), draw(32, 48)};
      const at::Tensor gradient = draw(rows, 32);
      Fp8LinearImpl layer(torch::nn::LinearOptions(48, 32).bias(false));
      layer.to(device_);
      const Tensors actual = Differentiate(
          [&](const Tensors& t) {
            layer.weight = t[1];
            return layer.forward(t[0]);
          },
          inputs, gradient, at::device(device_).dtype(at::kBFloat16));
      const Tensors expected = Differentiate([](const Tensors& t) { return t[0].mm(t[1].t()); },
                                             inputs, gradient, at::kDouble);
      const char* names[] = {"the output", "the input's gradient", "the weight's gradient"};
      for (size_t i = 0; i < actual.size(); ++i) {
        findings_.Near(names[i], actual[i], expected[i], Roundings(2, at::kBFloat16));
      }
    }
  }

 private:
  // Less than a vector, whole vectors, rows that are not aligned, and rows of many passes.
  std::vector<std::pair<int64_t, int64_t>> Shapes() const {
    std::vector<std::pair<int64_t, int64_t>> shapes = {{3, 6}, {300, 64}, {131, 1002}, {5, 8200}};
    if (!device_.is_cpu()) shapes.emplace_back(3001, 768);  // More than a GPU does at once.
    return shapes;
  }

  at::Device device_;
  Findings& findings_;
};

}  // namespace

std::vector<Check> LayerChecks(at::Device device) {
  const auto with = [device](auto method, const auto&... arguments) {
    return [=](Findings& findings) { (Comparer(device, findings).*method)(arguments...); };
  };
  return {
      {"Normalize, as LayerNorm", with(&Comparer::LayerNorm)},
      {"Normalize, as RMSNorm", with(&Comparer::RmsNorm)},
      {"Activate, as GELU", with(&Comparer::Gelu)},
      {"Activate, as gated SiLU", with(&Comparer::GatedSilu)},
      {"Rotate", with(&Comparer::Rope)},
      {"Multiply", with(&Comparer::Products)},
      {"Fp8Linear", with(&Comparer::Fp8Layer)},
      {"attention", with(&Comparer::Attention, Examples{{140, 140}}, 4, 0)},
      {"attention, in a plain batch", with(&Comparer::Attention, Examples{{128, 128}}, 2, 0)},
      {"attention, packed and grouped", with(&Comparer::Attention, Examples{{1, 150, 37}}, 2, 0)},
      {"attention, in a window", with(&Comparer::Attention, Examples{{150, 20}}, 1, 33)}};
}

}  // namespace zerod::selftest
