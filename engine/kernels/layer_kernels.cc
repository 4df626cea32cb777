#include "engine/kernels/layer_kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "engine/kernels/call.h"
#include "engine/kernels/upload.h"

namespace zerod::kernels {
namespace {

int64_t CountRows(const at::Tensor& input) {
  TORCH_CHECK(input.size(-1) > 0);
  return input.numel() / input.size(-1);
}

NormArrays NormArraysOf(const Call& call, const at::Tensor& input, const at::Tensor& addend,
                        const at::Tensor& weight, const at::Tensor& output,
                        const at::Tensor& moments, bool centred) {
  const at::ScalarType type = input.scalar_type();
  return {.type = TypeOf(input),
          .rows = CountRows(input),
          .width = input.size(-1),
          .centred = centred,
          .input = call.Data(input, type, input.numel()),
          .weight = call.Data(weight, type, input.size(-1)),
          .addend = call.Data(addend, type, input.numel()),
          .output = call.Data(output, type, input.numel()),
          .moments = call.Floats(moments, CountRows(input) * 2)};
}

void RunActivation(SigmoidUnit unit, bool gated, const at::Tensor& input, const at::Tensor& output,
                   const at::Tensor& gradient, const at::Tensor& input_gradient) {
  TORCH_CHECK(!gated || input.size(-1) % 2 == 0);
  const Call call(input);
  const at::ScalarType type = input.scalar_type();
  const int64_t rows = CountRows(input);
  const int64_t width = input.size(-1) / (gated ? 2 : 1);
  call->Activate({.type = TypeOf(input),
                  .rows = rows,
                  .width = width,
                  .unit = unit,
                  .gated = gated,
                  .input = call.Data(input, type, input.numel()),
                  .output = call.Data(output, type, rows * width),
                  .gradient = call.Data(gradient, type, rows * width),
                  .input_gradient = call.Data(input_gradient, type, input.numel())});
}

}  // namespace

Normalized Normalize(const at::Tensor& input, const at::Tensor& addend, const at::Tensor& weight,
                     const at::Tensor& bias, float eps, float weight_offset) {
  const Call call(input);
  Normalized result{at::empty_like(input),
                    at::empty({CountRows(input), 2}, input.options().dtype(at::kFloat)),
                    addend.defined() ? at::empty_like(input) : input};
  NormArrays arrays =
      NormArraysOf(call, input, addend, weight, result.output, result.moments, bias.defined());
  arrays.sum = addend.defined() ? result.sum.data_ptr() : nullptr;
  arrays.bias = call.Data(bias, input.scalar_type(), arrays.width);
  arrays.eps = eps;
  arrays.weight_offset = weight_offset;
  call->Normalize(arrays);
  return result;
}

NormGradients NormalizeBackward(const at::Tensor& gradient, const at::Tensor& sum_gradient,
                                const at::Tensor& sum, const at::Tensor& weight,
                                const at::Tensor& moments, bool has_bias, float weight_offset) {
  const Call call(sum);
  const at::Tensor input_gradient = at::empty_like(sum);
  NormArrays arrays =
      NormArraysOf(call, sum, sum_gradient, weight, input_gradient, moments, has_bias);
  const at::Tensor parts =
      at::empty({call->NormParts(arrays.rows), 2, arrays.width}, moments.options());
  const at::Tensor sums = at::empty({has_bias ? 2 : 1, arrays.width}, sum.options());
  arrays.gradient = call.Data(gradient, sum.scalar_type(), sum.numel());
  arrays.parts = call.Floats(parts, parts.numel());
  arrays.sums = sums.data_ptr();
  arrays.weight_offset = weight_offset;
  call->NormalizeBackward(arrays);
  return {input_gradient, sums.select(0, 0), has_bias ? sums.select(0, 1) : at::Tensor()};
}

at::Tensor Activate(SigmoidUnit unit, bool gated, const at::Tensor& input) {
  std::vector<int64_t> shape = input.sizes().vec();
  if (gated) shape.back() /= 2;
  at::Tensor output = at::empty(shape, input.options());
  RunActivation(unit, gated, input, output, {}, {});
  return output;
}

at::Tensor ActivateBackward(SigmoidUnit unit, bool gated, const at::Tensor& gradient,
                            const at::Tensor& input, const at::Tensor& output) {
  at::Tensor input_gradient = at::empty_like(input);
  RunActivation(unit, gated, input, output, gradient, input_gradient);
  return input_gradient;
}

void Rotate(const at::Tensor& output, const at::Tensor& heads, const at::Tensor& cos_sin,
            bool inverse) {
  TORCH_CHECK(heads.dim() == 3 && heads.size(2) % 2 == 0 && output.sizes() == heads.sizes());
  if (heads.numel() == 0) return;
  const Call call(heads);
  const auto data = [&](const at::Tensor& tensor) {
    return call.Data(tensor.select(0, 0), heads.scalar_type(), heads.size(1) * heads.size(2));
  };
  call->Rotate({.type = TypeOf(heads),
                .tokens = heads.size(0),
                .heads = heads.size(1),
                .width = heads.size(2),
                .input = data(heads),
                .input_stride = heads.stride(0),
                .cos_sin = call.Floats(cos_sin, heads.size(0) * heads.size(2)),
                .direction = inverse ? -1.0f : 1.0f,
                .output = data(output),
                .output_stride = output.stride(0)});
}

void AddRows(const at::Tensor& table, const at::Tensor& terms, std::span<const int64_t> rows,
             int64_t skipped_row) {
  TORCH_CHECK(table.dim() == 2);
  std::vector<std::pair<int64_t, int64_t>> sorted;  // Row and place.
  sorted.reserve(rows.size());
  for (int64_t place = 0; place < std::ssize(rows); ++place) {
    TORCH_CHECK(rows[place] >= 0 && rows[place] < table.size(0), "there is no row ", rows[place]);
    if (rows[place] != skipped_row) sorted.emplace_back(rows[place], place);
  }
  std::ranges::sort(sorted);

  // RowArrays' rows, starts and places, end to end.
  std::vector<int64_t> plan;
  std::vector<int64_t> starts;
  for (int64_t i = 0; i < std::ssize(sorted); ++i) {
    if (!plan.empty() && plan.back() == sorted[i].first) continue;
    plan.push_back(sorted[i].first);
    starts.push_back(i);
  }
  const int64_t groups = std::ssize(plan);
  plan.insert(plan.end(), starts.begin(), starts.end());
  plan.push_back(std::ssize(sorted));
  for (const auto& [row, place] : sorted) plan.push_back(place);

  const Call call(table);
  const at::Tensor uploaded = Upload<int64_t>(plan, table.device());
  const int64_t* const first = call.Integers(uploaded, std::ssize(plan));
  const at::ScalarType type = table.scalar_type();
  call->AddRows({.type = TypeOf(table),
                 .groups = groups,
                 .width = table.size(1),
                 .terms = call.Data(terms, type, std::ssize(rows) * table.size(1)),
                 .rows = first,
                 .starts = first + groups,
                 .places = first + 2 * groups + 1,
                 .table = call.Data(table, type, table.numel())});
}

}  // namespace zerod::kernels
