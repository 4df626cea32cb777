// Attention within each of a micro-batch's examples.

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "engine/kernels/products.h"
#include "engine/kernels/upload.h"
#include "engine/nn/fused.h"
#include "engine/nn/packed_attention.h"
#include "models/lm/examples.h"
#include "models/lm/layers.h"

namespace zerod {
namespace {

// The functions down to CausalAttention() take and give [examples, tokens, heads, width].

// With no mask, it is causal.
at::Tensor Attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                  const std::optional<at::Tensor>& mask, const AttentionOptions& options) {
  const at::Tensor q = queries.transpose(1, 2);
  // A GPU's kernel for fp32 and for masks needs a key for each query. Given fewer, LibTorch would
  // take its plain path, which holds all the scores.
  const bool repeats = !q.is_cpu() && (mask || q.scalar_type() == at::kFloat);
  const auto heads = [&](const at::Tensor& tensor) {
    const int64_t times = repeats ? queries.size(2) / tensor.size(2) : 1;
    return (times == 1 ? tensor : tensor.repeat_interleave(times, 2)).transpose(1, 2);
  };
  const at::Tensor k = heads(keys);
  const at::Tensor v = heads(values);
  return at::scaled_dot_product_attention(q, k, v, mask, options.dropout, /*is_causal=*/!mask,
                                          options.scale, /*enable_gqa=*/k.size(1) != q.size(1))
      .transpose(1, 2);
}

// A block of queries at a time, so that time and the mask do not grow with the length's square.
at::Tensor AttendInWindow(const at::Tensor& queries, const at::Tensor& keys,
                          const at::Tensor& values, const AttentionOptions& options) {
  const int64_t window = options.window;
  std::vector<at::Tensor> blocks;
  int64_t begin = 0;
  for (const at::Tensor& block : queries.split(window, 1)) {
    const int64_t before = std::min(begin, window - 1);
    const int64_t seen = before + block.size(1);
    const at::Tensor mask = at::ones({block.size(1), seen}, block.options().dtype(at::kBool))
                                .tril_(before)
                                .triu_(before - window + 1);
    blocks.push_back(Attend(block, keys.narrow(1, begin - before, seen),
                            values.narrow(1, begin - before, seen), mask, options));
    begin += window;
  }
  return at::cat(blocks, 1);
}

// Splitting into one part would still cost a copy in backward.
std::vector<at::Tensor> Split(const at::Tensor& tensor, const std::vector<int64_t>& sizes) {
  return sizes.size() == 1 ? std::vector{tensor} : tensor.split_with_sizes(sizes);
}

// For a plain batch LibTorch may choose cuDNN's kernel, which is the fastest on an H100. But that
// makes a plan for each new shape, may round dropout to sixteenths, and its backward is not
// deterministic.
bool IsPlainBatch(const Examples& examples, const AttentionOptions& options) {
  constexpr int64_t kRoundLength = 128;
  const int64_t length = examples.lengths.at(0);
  return std::ranges::count(examples.lengths, length) == std::ssize(examples.lengths) &&
         length % kRoundLength == 0 && (options.window == 0 || options.window >= length) &&
         options.dropout == 0 && !at::globalContext().deterministicAlgorithms();
}

}  // namespace

at::Tensor Examples::Positions(at::Device device) const {
  std::vector<int64_t> positions;
  for (const int64_t length : lengths) {
    positions.resize(positions.size() + length);
    std::iota(positions.end() - length, positions.end(), 0);
  }
  return kernels::Upload<int64_t>(positions, device);
}

at::Tensor CausalAttention(const at::Tensor& queries, const at::Tensor& keys,
                           const at::Tensor& values, const Examples& examples,
                           const AttentionOptions& options) {
  // With dropout, LibTorch's attention on a CPU would keep all the scores, three times.
  if (kernels::HasOwnProduct(queries) || (queries.is_cpu() && options.dropout > 0)) {
    const int64_t seed =
        options.dropout > 0 ? *at::empty(1, at::kLong).random_().const_data_ptr<int64_t>() : 0;
    return fused::Attend({queries, keys, values},
                         {examples.lengths, options.window, options.scale, options.dropout, seed})
        .flatten(1);
  }
  if (CanPackAttention(queries) && !IsPlainBatch(examples, options)) {
    return PackedAttention(queries, keys, values, examples.lengths, options.window, options.scale,
                           options.dropout)
        .flatten(1);
  }
  // Neighbours of one length are a batch.
  std::vector<int64_t> lengths;
  std::vector<int64_t> tokens;
  for (const int64_t length : examples.lengths) {
    if (lengths.empty() || lengths.back() != length) {
      lengths.push_back(length);
      tokens.push_back(0);
    }
    tokens.back() += length;
  }
  const std::vector<at::Tensor> parts[] = {Split(queries, tokens), Split(keys, tokens),
                                           Split(values, tokens)};
  std::vector<at::Tensor> outputs;
  outputs.reserve(lengths.size());
  for (size_t i = 0; i < lengths.size(); ++i) {
    const auto batch = [&](int role) { return parts[role][i].unflatten(0, {-1, lengths[i]}); };
    const at::Tensor q = batch(0);
    const at::Tensor k = batch(1);
    const at::Tensor v = batch(2);
    const bool slides = options.window > 0 && options.window < lengths[i];
    outputs.push_back(
        (slides ? AttendInWindow(q, k, v, options) : Attend(q, k, v, std::nullopt, options))
            .reshape({tokens[i], -1}));
  }
  return outputs.size() == 1 ? outputs.front() : at::cat(outputs);
}

}  // namespace zerod
