#include "engine/kernels/kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "engine/kernels/call.h"
#include "engine/kernels/cpu/backend.h"

namespace zerod::kernels {
namespace {

constexpr int64_t kFp8Findings = sizeof(Fp8Arrays::Results) / sizeof(float);

int64_t FlatSize(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.numel() % kBlock == 0, tensor.numel(), " elements are not whole blocks");
  return tensor.numel();
}

UpdateArrays OnHost(const at::Tensor& first, const at::Tensor& second,
                    const PackedMoments& packed) {
  TORCH_CHECK(first.is_cpu());
  const Call call(first);
  const int64_t numel = FlatSize(first);
  return {.numel = numel,
          .first = call.Floats(first, numel),
          .second = call.Floats(second, numel),
          .codes = static_cast<uint16_t*>(call.Data(packed.codes, at::kShort, numel)),
          .tops = static_cast<uint32_t*>(call.Data(packed.tops, at::kInt, numel / kBlock))};
}

Nf4Arrays ArraysOfNf4(const at::Tensor& packed, const at::Tensor& values) {
  const Call call(values);
  const int64_t numel = FlatSize(values);
  return {numel, static_cast<Nf4Block*>(call.Data(packed, at::kByte, Nf4Bytes(numel))),
          TypeOf(values), call.Data(values, values.scalar_type(), numel)};
}

}  // namespace

void AddInOrder(const at::Tensor& sum, std::span<const at::Tensor> sources, bool overwrite,
                const at::Tensor& fault) {
  TORCH_CHECK(!sources.empty() && sources.size() <= size_t{1} << kSourceBits);
  const Call call(sum);
  SumArrays arrays{.numel = FlatSize(sum),
                   .sum = call.Floats(sum, sum.numel()),
                   .source_type = TypeOf(sources[0]),
                   .overwrite = overwrite,
                   .fault = call.Integers(fault, 1)};
  // Many sources take several passes, and the first would overwrite one that is also the sum.
  std::vector<at::Tensor> terms(sources.begin(), sources.end());
  for (size_t i = SumArrays::kMostSources; i < terms.size(); ++i) {
    if (terms[i].data_ptr() == arrays.sum) terms[i] = terms[i].clone();
  }
  for (const auto count = static_cast<int>(terms.size()); arrays.first_source < count;) {
    arrays.count = std::min(SumArrays::kMostSources, count - arrays.first_source);
    for (int i = 0; i < arrays.count; ++i) {
      arrays.sources[i] =
          call.Data(terms[arrays.first_source + i], terms[0].scalar_type(), arrays.numel);
    }
    call->AddInOrder(arrays);
    arrays.first_source += arrays.count;
    arrays.overwrite = false;
  }
}

std::optional<NonFinite> ReadFault(int64_t fault) {
  if (fault == 0) return std::nullopt;
  const int64_t place = FaultAt(0, 0) & ~fault;  // A subtraction that no value overflows.
  return NonFinite{static_cast<int>(place % (1 << kSourceBits)), place >> kSourceBits};
}

void AddSquares(const at::Tensor& values, const at::Tensor& squares) {
  TORCH_CHECK(squares.defined());
  const Call call(values);
  call->AddSquares({FlatSize(values), TypeOf(values),
                    call.Data(values, values.scalar_type(), values.numel()),
                    static_cast<uint64_t*>(call.Data(squares, at::kLong, kSquareWords))});
}

ExactSum ReadSquares(const at::Tensor& squares) {
  TORCH_CHECK(squares.is_cpu(), "copy the squares to the host first");
  const auto* words =
      static_cast<const uint64_t*>(Call(squares).Data(squares, at::kLong, kSquareWords));
  ExactSum sum;
  for (int digit = 0; digit < kSquareDigits; ++digit) {
    const int exponent = kLowestSquareExponent + 32 * digit;
    sum.Add(std::ldexp(static_cast<uint32_t>(words[digit]), exponent));
    sum.Add(std::ldexp(static_cast<uint32_t>(words[digit] >> 32), exponent + 32));
  }
  if (words[kSquareDigits] != 0) sum.Add(std::numeric_limits<double>::infinity());
  return sum;
}

void Update(const UpdateRule& rule, const UpdateTensors& tensors) {
  const auto& [codes, tops] = tensors.packed;
  const bool plain = !codes.defined();
  TORCH_CHECK(plain || (tops.defined() && rule.kind == UpdateRule::Kind::kAdam));
  TORCH_CHECK(tensors.first_moment.defined() == (plain && UpdateRule::HasFirst(rule.kind)));
  TORCH_CHECK(tensors.second_moment.defined() == (plain && UpdateRule::HasSecond(rule.kind)));
  const Call call(tensors.master);
  const int64_t numel = FlatSize(tensors.master);
  const at::Tensor& typed = tensors.weights.defined() ? tensors.weights : tensors.master;
  call->Update(rule,
               {.numel = numel,
                .gradient_type = TypeOf(tensors.gradient),
                .gradient = call.Data(tensors.gradient, tensors.gradient.scalar_type(), numel),
                .master = call.Floats(tensors.master, numel),
                .first = call.Floats(tensors.first_moment, numel),
                .second = call.Floats(tensors.second_moment, numel),
                .weights = call.Data(tensors.weights, typed.scalar_type(), numel),
                .weights_type = TypeOf(typed),
                .codes = static_cast<uint16_t*>(call.Data(codes, at::kShort, numel)),
                .tops = static_cast<uint32_t*>(call.Data(tops, at::kInt, numel / kBlock))});
}

void PackMoments(const at::Tensor& first, const at::Tensor& second, const PackedMoments& out) {
  cpu::PackMoments(OnHost(first, second, out));
}

std::pair<at::Tensor, at::Tensor> UnpackMoments(const PackedMoments& packed) {
  const at::Tensor both = at::empty({2, packed.codes.numel()}, at::kFloat);
  cpu::UnpackMoments(OnHost(both[0], both[1], packed));
  return {both[0], both[1]};
}

void RoundToNf4(const at::Tensor& values, const at::Tensor& packed) {
  TORCH_CHECK(values.is_cpu() && values.scalar_type() == at::kFloat);
  cpu::RoundToNf4(ArraysOfNf4(packed, values));
}

void WidenNf4(const at::Tensor& packed, const at::Tensor& values) {
  Call(values)->WidenNf4(ArraysOfNf4(packed, values));
}

at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                        const at::Tensor& gradient_scale) {
  TORCH_CHECK(logits.dim() == 2 && logits.size(1) > 0);
  TORCH_CHECK(logits.is_contiguous() ||
              (logits.stride(1) == 1 && logits.stride(0) >= logits.size(1)));
  const Call call(logits);
  const int64_t rows = logits.size(0);
  at::Tensor losses = at::empty(rows, logits.options().dtype(at::kFloat));
  call->CrossEntropy({.type = TypeOf(logits),
                      .rows = rows,
                      .classes = logits.size(1),
                      .stride = logits.stride(0),
                      .logits = logits.data_ptr(),
                      .targets = call.Integers(targets, rows),
                      .gradient_scale = call.Floats(gradient_scale, 1),
                      .losses = call.Floats(losses, rows)});
  return losses;
}

at::Tensor NewFp8Findings(int64_t casts, at::Device device) {
  return at::zeros({casts, kFp8Findings}, at::device(device).dtype(at::kFloat));
}

RoundedToFp8 RoundToFp8(const at::Tensor& matrix, float past_maximum, at::ScalarType fp8_type,
                        Fp8Layouts layouts, const at::Tensor& findings) {
  TORCH_CHECK(fp8_type == at::kFloat8_e4m3fn || fp8_type == at::kFloat8_e5m2);
  TORCH_CHECK(matrix.dim() == 2);
  const Call call(matrix);
  if (!call->PacksFp8()) layouts = {};
  const at::ScalarType type = call->PacksFp8() ? fp8_type : at::kFloat;
  const int64_t columns = matrix.size(1);
  const int64_t padded_rows = DivideUp(matrix.size(0), kFp8Alignment) * kFp8Alignment;
  RoundedToFp8 rounded{.inverse_scale = findings.select(0, 0), .maximum = Fp8Maxima(findings)};
  const at::TensorOptions options = matrix.options().dtype(type);
  if (layouts.values) rounded.values = at::empty(matrix.sizes(), options);
  if (layouts.transposed) rounded.transposed = at::empty({columns, padded_rows}, options);
  call->RoundToFp8(
      {.type = TypeOf(matrix),
       .rows = matrix.size(0),
       .columns = columns,
       .source = call.Data(matrix, matrix.scalar_type(), matrix.numel()),
       .past_maximum = past_maximum,
       .e4m3 = fp8_type == at::kFloat8_e4m3fn,
       .values = call.Data(rounded.values, type, matrix.numel()),
       .transposed =
           static_cast<uint8_t*>(call.Data(rounded.transposed, type, columns * padded_rows)),
       .padded_rows = padded_rows,
       .results = static_cast<Fp8Arrays::Results*>(call.Data(findings, at::kFloat, kFp8Findings))});
  return rounded;
}

}  // namespace zerod::kernels
