#include "engine/kernels/attention.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>

#include "core/seed.h"
#include "engine/kernels/call.h"
#include "engine/kernels/cpu/product_loops.h"

namespace zerod::kernels {
namespace {

using cpu::Matrix;

constexpr int64_t kQueryBlock = 96;

Matrix Head(const at::Tensor& heads, Range tokens, int64_t head) {
  char* const data =
      static_cast<char*>(heads.data_ptr()) + head * heads.stride(1) * heads.element_size();
  return Matrix{TypeOf(heads), data, heads.size(0), heads.size(2), heads.stride(0)}.Rows(tokens);
}

// One thread's work, forward or backward.
class Pass {
 public:
  // Forward has no `gradient`, and its output is in `results.queries`.
  Pass(const AttentionInputs& inputs, const AttentionSettings& settings, const at::Tensor& gradient,
       const AttentionInputs& results)
      : inputs_(inputs), settings_(settings), gradient_(gradient), results_(results) {
    const int64_t longest = std::ranges::max(settings.lengths);
    const int64_t width = inputs.queries.size(2);
    const int64_t stride = (DivideUp(longest, cpu::kScoreAlignment) | 1) * cpu::kScoreAlignment;
    scores_ = NewMatrix(kQueryBlock, stride);
    room_ = static_cast<float*>(
        NewMatrix(1, cpu::ProductRoom({TypeOf(inputs.queries), {}, kQueryBlock, width})).data);
    if (!gradient.defined()) return;
    score_gradients_ = NewMatrix(kQueryBlock, stride);
    key_sums_ = NewMatrix(longest, width);
    value_sums_ = NewMatrix(longest, width);
  }

  // For all the queries of an example that share a head of the keys.
  void Run(Range tokens, int64_t key_head) const {
    const int64_t group = inputs_.queries.size(1) / inputs_.keys.size(1);
    const Range all{0, tokens.size()};
    if (gradient_.defined()) {
      for (const Matrix& sums : {key_sums_, value_sums_}) {
        std::fill_n(static_cast<float*>(sums.data), all.size() * sums.columns, 0.0f);
      }
    }
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      for (int64_t first = 0; first < all.end; first += kQueryBlock) {
        RunBlock(tokens, Range{first, first + kQueryBlock}.Within(all), head, key_head);
      }
    }
    if (!gradient_.defined()) return;
    cpu::Convert(Head(results_.keys, tokens, key_head), key_sums_.Rows(all));
    cpu::Convert(Head(results_.values, tokens, key_head), value_sums_.Rows(all));
  }

 private:
  Matrix NewMatrix(int64_t rows, int64_t columns) {
    memory_.push_back(at::empty({rows, columns}, at::kFloat));
    return {Element::kFp32, memory_.back().data_ptr(), rows, columns, columns};
  }

  int64_t FirstSeen(int64_t query) const {
    return settings_.window == 0 ? 0 : std::max<int64_t>(0, query + 1 - settings_.window);
  }

  void RunBlock(Range tokens, Range block, int64_t head, int64_t key_head) const {
    const bool backward = gradient_.defined();
    const Range seen{FirstSeen(block.begin), block.end};
    const Matrix queries = Head(inputs_.queries, tokens, head).Rows(block);
    const Matrix keys = Head(inputs_.keys, tokens, key_head).Rows(seen);
    const Matrix values = Head(inputs_.values, tokens, key_head).Rows(seen);
    const Matrix result = Head(results_.queries, tokens, head).Rows(block);
    const Matrix scores = scores_.Rows({0, block.size()}).Columns({0, seen.size()});
    Matrix gradients = scores;
    gradients.data = score_gradients_.data;

    cpu::Multiply(scores, queries, keys.Transposed(), /*add=*/false, room_);
    const Matrix incoming = backward ? Head(gradient_, tokens, head).Rows(block) : Matrix();
    if (backward) cpu::Multiply(gradients, incoming, values.Transposed(), /*add=*/false, room_);
    for (int64_t query = block.begin; query < block.end; ++query) {
      const int64_t offset = (query - block.begin) * scores.row_stride;
      cpu::Softmax({.scores = static_cast<float*>(scores.data) + offset,
                    .gradients = backward ? static_cast<float*>(gradients.data) + offset : nullptr,
                    .length = seen.size(),
                    .seen = {FirstSeen(query) - seen.begin, query + 1 - seen.begin},
                    .scale = static_cast<float>(settings_.scale),
                    .dropout = settings_.dropout,
                    .key = DeriveSeed(settings_.seed, "", {tokens.begin + query, head})});
    }
    if (!backward) return cpu::Multiply(result, scores, values, /*add=*/false, room_);
    cpu::Multiply(result, gradients, keys, /*add=*/false, room_);
    cpu::Multiply(key_sums_.Rows(seen), gradients.Transposed(), queries, /*add=*/true, room_);
    cpu::Multiply(value_sums_.Rows(seen), scores.Transposed(), incoming, /*add=*/true, room_);
  }

  const AttentionInputs& inputs_;
  const AttentionSettings& settings_;
  const at::Tensor& gradient_;
  const AttentionInputs& results_;
  std::vector<at::Tensor> memory_;
  Matrix scores_{};
  Matrix score_gradients_{};
  Matrix key_sums_{};
  Matrix value_sums_{};
  float* room_ = nullptr;
};

void RunPasses(const AttentionInputs& inputs, const AttentionSettings& settings,
               const at::Tensor& gradient, const AttentionInputs& results) {
  std::vector<int64_t> starts = {0};
  for (const int64_t length : settings.lengths) starts.push_back(starts.back() + length);
  const auto& [queries, keys, values] = inputs;
  for (const at::Tensor& heads : {queries, keys, values, gradient.defined() ? gradient : queries}) {
    TORCH_CHECK(heads.is_cpu() && heads.dim() == 3 && heads.size(2) == queries.size(2) &&
                heads.stride(2) == 1 && heads.dtype() == queries.dtype());
    TORCH_CHECK(heads.size(0) == starts.back() && starts.back() > 0, "examples of ", starts.back(),
                " tokens in all do not match queries of ", heads.size(0));
  }
  const int64_t key_heads = keys.size(1);
  TORCH_CHECK(values.size(1) == key_heads && queries.size(1) % key_heads == 0);

  // Examples differ in length, so each thread takes the next piece when it is free.
  const int64_t pieces = std::ssize(settings.lengths) * key_heads;
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, pieces, 1, [&](int64_t, int64_t) {
    const Pass pass(inputs, settings, gradient, results);
    for (int64_t piece = next++; piece < pieces; piece = next++) {
      pass.Run({starts[piece / key_heads], starts[piece / key_heads + 1]}, piece % key_heads);
    }
  });
}

at::Tensor DenseLike(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options());
}

}  // namespace

at::Tensor Attend(const AttentionInputs& inputs, const AttentionSettings& settings) {
  const AttentionInputs results{DenseLike(inputs.queries)};
  RunPasses(inputs, settings, {}, results);
  return results.queries;
}

AttentionInputs AttendBackward(const at::Tensor& gradient, const AttentionInputs& inputs,
                               const AttentionSettings& settings) {
  AttentionInputs results{DenseLike(inputs.queries), DenseLike(inputs.keys),
                          DenseLike(inputs.values)};
  RunPasses(inputs, settings, gradient, results);
  return results;
}

}  // namespace zerod::kernels
