#include "zerod/tiled_linear.h"

#include <ATen/ATen.h>
#include <torch/utils.h>

#include <cmath>

#include "core/shard_layout.h"
#include "engine/check.h"

namespace zerod::internal {
namespace {

Range Cut(int64_t features, int64_t splits, int64_t index) {
  return {features * index / splits, features * (index + 1) / splits};
}

at::Tensor Narrow(const at::Tensor& tensor, int64_t dimension, Range range) {
  return tensor.narrow(dimension, range.begin, range.size());
}

}  // namespace

Tiling::Tiling(const torch::nn::LinearOptions& options, TileSplits splits, at::Tensor weight,
               at::Tensor bias)
    : options_(options), splits_(splits), weight_(std::move(weight)), bias_(std::move(bias)) {
  const auto require = [](const char* side, int64_t features, int64_t parts) {
    ZEROD_REQUIRE(parts >= 1 && parts <= features, "cannot cut ", features, " ", side,
                  " features into ", parts, " tiles: the splits must be from 1 to ", features);
  };
  require("input", options.in_features(), splits.in);
  require("output", options.out_features(), splits.out);
}

torch::nn::LinearOptions Tiling::TileOptions(int64_t out, int64_t in) const {
  return torch::nn::LinearOptions(Cut(options_.in_features(), splits_.in, in).size(),
                                  Cut(options_.out_features(), splits_.out, out).size())
      .bias(options_.bias() && in == splits_.in - 1);
}

void Tiling::InitializeTile(int64_t out, int64_t in, const at::Tensor& weight,
                            const at::Tensor& bias) const {
  const torch::NoGradGuard no_grad;
  if (!weight_.defined()) {
    const double bound = 1 / std::sqrt(options_.in_features());
    weight.uniform_(-bound, bound);
    if (bias.defined()) bias.uniform_(-bound, bound);
    return;
  }
  const auto take = [](const at::Tensor& parameter, const at::Tensor& part, bool requires_grad) {
    parameter.set_data(part.clone(at::MemoryFormat::Contiguous));
    parameter.set_requires_grad(requires_grad);
  };
  const Range rows = Cut(options_.out_features(), splits_.out, out);
  const Range columns = Cut(options_.in_features(), splits_.in, in);
  take(weight, Narrow(Narrow(weight_, 0, rows), 1, columns), weight_.requires_grad());
  if (bias.defined()) take(bias, Narrow(bias_, 0, rows), bias_.requires_grad());
}

void Tiling::ForgetSource() {
  weight_.reset();
  bias_.reset();
}

at::Tensor Tiling::Apply(
    const at::Tensor& input,
    const std::function<at::Tensor(int64_t, int64_t, const at::Tensor&)>& tile) const {
  ZEROD_REQUIRE(input.dim() > 0 && input.size(-1) == options_.in_features(), "a tiled layer of ",
                options_.in_features(), " inputs was given a tensor of shape ", input.sizes());
  std::vector<at::Tensor> parts;
  parts.reserve(splits_.in);
  for (int64_t in = 0; in < splits_.in; ++in) {
    parts.push_back(Narrow(input, -1, Cut(options_.in_features(), splits_.in, in)).contiguous());
  }
  std::vector<at::Tensor> sums;
  for (int64_t out = 0; out < splits_.out; ++out) {
    at::Tensor sum = tile(out, 0, parts[0]);
    const at::ScalarType type = sum.scalar_type();
    // Like one product, a sum of several rounds to 16 bits only at its end.
    if (splits_.in > 1 && at::isReducedFloatingType(type)) sum = sum.to(at::kFloat);
    for (int64_t in = 1; in < splits_.in; ++in) sum = sum + tile(out, in, parts[in]);
    sums.push_back(sum.to(type));
  }
  return sums.size() == 1 ? sums.front() : at::cat(sums, -1);
}

at::Tensor Tiling::JoinBiases(const std::vector<at::Tensor>& biases) {
  return biases.empty() ? at::Tensor() : at::cat(biases);
}

}  // namespace zerod::internal
