#include "worker/kernels/layer_kernels.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <functional>

#include "worker/kernels/cpu/arrays.h"
#include "worker/kernels/cpu/layer_loops.h"

namespace zerod::kernels {
namespace {

constexpr int64_t kElementsWorthAThread = int64_t{1} << 15;
// The weight's gradient is summed over so many rows at a time, whichever thread has them.
constexpr int64_t kRowsInASum = 64;

// A tensor of the same type as `like`, or null if it is undefined.
void* DataLike(const at::Tensor& like, const at::Tensor& tensor, int64_t numel) {
  TORCH_CHECK(!tensor.defined() || tensor.dtype() == like.dtype());
  return Data(tensor, numel);
}

template <typename Function>
void ForRows(int64_t rows, int64_t width, const Function& function) {
  at::parallel_for(0, rows, DivideUp(kElementsWorthAThread, std::max<int64_t>(width, 1)),
                   [&](int64_t begin, int64_t end) { function(Range{begin, end}); });
}

cpu::NormArrays NormArraysOf(const at::Tensor& input, const at::Tensor& weight,
                             const at::Tensor& output, const at::Tensor& moments, bool centred) {
  return {.type = TypeOf(input),
          .width = input.size(-1),
          .centred = centred,
          .input = Data(input, input.numel()),
          .weight = DataLike(input, weight, input.size(-1)),
          .output = Data(output, input.numel()),
          .moments = Floats(moments, input.numel() / input.size(-1) * 2)};
}

void RunActivation(SigmoidUnit unit, const at::Tensor& input, const at::Tensor& factor,
                   const at::Tensor& gradient, const ActivationGradients& outputs) {
  const int64_t numel = input.numel();
  const cpu::ActivationArrays arrays{.type = TypeOf(input),
                                     .unit = unit,
                                     .input = Data(input, numel),
                                     .factor = DataLike(input, factor, numel),
                                     .output = Data(outputs.input, numel),
                                     .gradient = DataLike(input, gradient, numel),
                                     .factor_gradient = Data(outputs.factor, numel)};
  ForRows(numel, 1, [&](Range elements) { cpu::Activate(arrays, elements); });
}

}  // namespace

Normalized Normalize(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     float eps) {
  const int64_t width = input.size(-1);
  TORCH_CHECK(width > 0);
  const int64_t rows = input.numel() / width;
  Normalized result{at::empty_like(input), at::empty({rows, 2}, at::kFloat)};
  cpu::NormArrays arrays =
      NormArraysOf(input, weight, result.output, result.moments, bias.defined());
  arrays.bias = DataLike(input, bias, width);
  arrays.eps = eps;
  ForRows(rows, width, [&](Range part) { cpu::Normalize(arrays, part); });
  return result;
}

NormGradients NormalizeBackward(const at::Tensor& gradient, const at::Tensor& input,
                                const at::Tensor& weight, const at::Tensor& moments,
                                bool has_bias) {
  const int64_t width = input.size(-1);
  const int64_t rows = input.numel() / width;
  const at::Tensor input_gradient = at::empty_like(input);
  const at::Tensor parts = at::zeros({DivideUp(rows, kRowsInASum), 2, width}, at::kFloat);
  float* const first = Floats(parts, parts.numel());
  cpu::NormArrays shared = NormArraysOf(input, weight, input_gradient, moments, has_bias);
  shared.gradient = DataLike(input, gradient, input.numel());
  ForRows(parts.size(0), kRowsInASum * width, [&](Range range) {
    cpu::NormArrays arrays = shared;
    for (int64_t part = range.begin; part < range.end; ++part) {
      arrays.sums = first + part * 2 * width;
      cpu::Normalize(arrays, {part * kRowsInASum, std::min(rows, (part + 1) * kRowsInASum)});
    }
  });
  const at::Tensor sums = at::zeros({2, width}, at::kFloat);
  float* const sum = Floats(sums, 2 * width);
  for (const float* part = first; part < first + parts.numel(); part += 2 * width) {
    std::transform(sum, sum + 2 * width, part, sum, std::plus());
  }
  const at::Tensor rounded = sums.to(weight.scalar_type());
  return {input_gradient, rounded.select(0, 0), has_bias ? rounded.select(0, 1) : at::Tensor()};
}

at::Tensor Activate(SigmoidUnit unit, const at::Tensor& input, const at::Tensor& factor) {
  at::Tensor output = at::empty_like(input);
  RunActivation(unit, input, factor, {}, {output});
  return output;
}

ActivationGradients ActivateBackward(SigmoidUnit unit, const at::Tensor& gradient,
                                     const at::Tensor& input, const at::Tensor& factor) {
  ActivationGradients result{at::empty_like(input),
                             factor.defined() ? at::empty_like(input) : at::Tensor()};
  RunActivation(unit, input, factor, gradient, result);
  return result;
}

at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& turns, bool inverse) {
  TORCH_CHECK(heads.dim() == 3 && heads.size(2) % 2 == 0);
  at::Tensor output = at::empty_like(heads);
  const cpu::RotationArrays arrays{.type = TypeOf(heads),
                                   .heads = heads.size(1),
                                   .width = heads.size(2),
                                   .input = Data(heads, heads.numel()),
                                   .turns = Floats(turns, heads.size(0) * heads.size(2)),
                                   .direction = inverse ? -1.0f : 1.0f,
                                   .output = Data(output, heads.numel())};
  ForRows(heads.size(0), arrays.heads * arrays.width,
          [&](Range tokens) { cpu::Rotate(arrays, tokens); });
  return output;
}

}  // namespace zerod::kernels
