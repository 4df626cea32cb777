// Checks the tensors, and shares the vector loops among LibTorch's threads.

#include "worker/kernels/kernels.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <cmath>
#include <mutex>
#include <vector>

#include "worker/kernels/cpu/arrays.h"
#include "worker/kernels/cpu/vector_loops.h"

namespace zerod::kernels {
namespace {

constexpr int64_t kBlocksWorthAThread = 256;

template <typename Function>
void ForBlocks(int64_t numel, const Function& function) {
  TORCH_CHECK(numel % kBlock == 0);
  at::parallel_for(0, numel / kBlock, kBlocksWorthAThread, [&](int64_t begin, int64_t end) {
    function(Range{begin * kBlock, end * kBlock});
  });
}

}  // namespace

std::optional<NonFinite> AddInOrder(const at::Tensor& sum, std::span<const at::Tensor> sources,
                                    bool overwrite) {
  TORCH_CHECK(!sources.empty());
  std::vector<const void*> data;
  for (const at::Tensor& source : sources) {
    TORCH_CHECK(source.dtype() == sources[0].dtype());
    data.push_back(Data(source, sum.numel()));
  }
  const cpu::SumArrays arrays{Floats(sum, sum.numel()), data, TypeOf(sources[0]), overwrite};
  std::mutex mutex;
  int64_t first = -1;
  ForBlocks(sum.numel(), [&](Range range) {
    const int64_t place = cpu::AddInOrder(arrays, range);
    const std::scoped_lock lock(mutex);
    if (place >= 0 && (first < 0 || place < first)) first = place;
  });
  if (first < 0) return std::nullopt;
  const auto count = static_cast<int64_t>(sources.size());
  return NonFinite{static_cast<int>(first % count), first / count};
}

void AddSquares(const at::Tensor& values, ExactSum& sum) {
  const float* data = Floats(values, values.numel());
  std::mutex mutex;
  ForBlocks(values.numel(), [&](Range range) {
    ExactSum part;
    cpu::AddSquares(data, range, part);
    const std::scoped_lock lock(mutex);
    sum.Add(part);
  });
}

void Update(const UpdateRule& rule, const UpdateTensors& tensors) {
  TORCH_CHECK(tensors.first_moment.defined() == UpdateRule::HasFirst(rule.kind));
  TORCH_CHECK(tensors.second_moment.defined() == UpdateRule::HasSecond(rule.kind));
  const int64_t numel = tensors.master.numel();
  const cpu::UpdateArrays arrays{
      .gradient = Floats(tensors.gradient, numel),
      .master = Floats(tensors.master, numel),
      .first = Floats(tensors.first_moment, numel),
      .second = Floats(tensors.second_moment, numel),
      .weights = Data(tensors.weights, numel),
      .weights_type = tensors.weights.defined() ? TypeOf(tensors.weights) : Precision::kFp32};
  ForBlocks(numel, [&](Range range) { cpu::Update(rule, arrays, range); });
}

at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                        std::optional<float> gradient_scale) {
  const int64_t rows = logits.size(0);
  const int64_t classes = logits.size(1);
  TORCH_CHECK(targets.scalar_type() == at::kLong);
  char* const data = static_cast<char*>(Data(logits, rows * classes));
  const auto* const target = static_cast<const int64_t*>(Data(targets, rows));
  at::Tensor losses = at::empty(rows, at::kFloat);
  float* const loss = Floats(losses, rows);
  at::parallel_for(0, rows, 1, [&](int64_t begin, int64_t end) {
    std::vector<float> scratch(classes + kBlock);
    for (int64_t row = begin; row < end; ++row) {
      TORCH_CHECK(target[row] >= 0 && target[row] < classes, "target ", target[row],
                  " is not one of the ", classes, " classes");
      loss[row] = cpu::CrossEntropy({.logits = data + row * classes * logits.element_size(),
                                     .type = TypeOf(logits),
                                     .classes = classes,
                                     .target = target[row],
                                     .gradient_scale = gradient_scale ? &*gradient_scale : nullptr,
                                     .scratch = scratch.data()});
    }
  });
  return losses;
}

RoundedToFp8 RoundToFp8(const at::Tensor& tensor, float scale, at::ScalarType fp8_type) {
  const bool e4m3 = fp8_type == at::kFloat8_e4m3fn;
  TORCH_CHECK(e4m3 || fp8_type == at::kFloat8_e5m2);
  RoundedToFp8 result{at::empty(tensor.sizes(), at::kFloat), 0};
  const cpu::Fp8Arrays arrays{.source = Data(tensor, tensor.numel()),
                              .source_type = TypeOf(tensor),
                              .rounded = Floats(result.values, tensor.numel()),
                              .scale = scale,
                              .largest = LargestFp8(fp8_type),
                              .least_normal = e4m3 ? 0x1p-6f : 0x1p-14f,
                              .mantissa_bits = e4m3 ? 3 : 2};
  std::mutex mutex;
  at::parallel_for(0, tensor.numel(), kBlocksWorthAThread * kBlock,
                   [&](int64_t begin, int64_t end) {
                     const float maximum = cpu::RoundToFp8(arrays, {begin, end});
                     const std::scoped_lock lock(mutex);
                     if (std::isnan(maximum) || maximum > result.maximum) result.maximum = maximum;
                   });
  return result;
}

}  // namespace zerod::kernels
