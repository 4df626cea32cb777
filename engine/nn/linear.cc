#include "zerod/linear.h"

#include <ATen/ATen.h>
#include <torch/utils.h>

#include <cmath>

#include "engine/check.h"
#include "engine/nn/linear_function.h"

namespace zerod {

at::ScalarType LinearImpl::ComputeType(const at::Tensor& rows) const {
  return TypeOfProduct(rows, weight);
}

LinearImpl::LinearImpl(const torch::nn::LinearOptions& options, WeightLayout layout)
    : torch::nn::Module("zerod::Linear"), options(options), layout(layout) {
  const int64_t in = options.in_features();
  const int64_t out = options.out_features();
  weight = register_parameter(
      "weight", layout == WeightLayout::kOutIn ? at::empty({out, in}) : at::empty({in, out}));
  if (options.bias()) bias = register_parameter("bias", at::empty(out));

  const torch::NoGradGuard no_grad;
  const double bound = in == 0 ? 0 : 1 / std::sqrt(in);
  weight.uniform_(-bound, bound);
  if (bias.defined()) bias.uniform_(-bound, bound);
}

at::Tensor LinearImpl::forward(const at::Tensor& input) {
  ZEROD_REQUIRE(input.dim() > 0 && input.size(-1) == options.in_features(), "a linear layer of ",
                options.in_features(), " inputs was given a tensor of shape ", input.sizes());
  if (input.dim() == 2) return MultiplyAndAdapt(input);
  std::vector<int64_t> shape = input.sizes().vec();
  shape.pop_back();
  const at::Tensor output =
      MultiplyAndAdapt(input.reshape({c10::multiply_integers(shape), options.in_features()}));
  shape.push_back(options.out_features());
  return output.view(shape);
}

at::Tensor LinearImpl::MultiplyAndAdapt(const at::Tensor& rows) {
  at::Tensor output = Multiply(rows);
  if (!adapter) return output;
  const at::Tensor narrow = adapter->a->forward(at::dropout(rows, adapter->dropout, is_training()));
  return at::add(output, adapter->b->forward(narrow), adapter->scale);
}

at::Tensor LinearImpl::Multiply(const at::Tensor& rows) {
  return ApplyLinear(rows, weight, bias, layout);
}

}  // namespace zerod
