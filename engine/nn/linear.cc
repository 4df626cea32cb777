#include "zerod/linear.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/utils.h>

#include <cmath>

#include "engine/check.h"
#include "engine/kernels/products.h"
#include "engine/nn/linear_function.h"
#include "engine/torch_compat/functorch.h"
#include "engine/torch_compat/plain_ops.h"
#include "zerod/layer_hooks.h"

namespace zerod {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The weight as the right-hand side of rows × weight.
at::Tensor InOut(const at::Tensor& weight, WeightLayout layout) {
  return layout == WeightLayout::kInOut ? weight : weight.t();
}

// Returns nothing if the gradient went straight to the engine.
at::Tensor WeightGradient(const at::Tensor& weight, WeightLayout layout, const at::Tensor& rows,
                          const at::Tensor& output_gradient) {
  const bool in_out = layout == WeightLayout::kInOut;
  const at::Tensor left = (in_out ? rows : output_gradient).t();
  const at::Tensor& right = in_out ? output_gradient : rows;
  const bool direct = !at::GradMode::is_enabled() && weight.dtype() == rows.dtype();
  std::optional<GradientBuffer> buffer = direct ? ClaimGradientBuffer(weight) : std::nullopt;
  if (!buffer) return kernels::Multiply(left, right);
  kernels::MultiplyInto(buffer->tensor, left, right, /*add=*/!buffer->is_empty);
  return {};
}

struct LinearFunction : torch::autograd::Function<LinearFunction> {
  // `rows` and `bias` have the type to compute in. The weight is cast anew each time it is used.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            WeightLayout layout) {
    const NoAutocast no_autocast;
    context->save_for_backward({weight.requires_grad() ? rows : at::Tensor(), weight});
    context->saved_data["layout"] = static_cast<int64_t>(layout);
    context->saved_data["has_bias"] = bias.has_value();
    const at::Tensor right = InOut(weight.to(rows.scalar_type()), layout);
    return kernels::Multiply(rows, right, bias.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const NoAutocast no_autocast;
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& weight = saved[1];
    const at::Tensor& gradient = gradients[0];
    const auto layout = static_cast<WeightLayout>(context->saved_data["layout"].toInt());
    variable_list result(4);
    if (context->needs_input_grad(0)) {
      result[0] = kernels::Multiply(gradient, InOut(weight.to(gradient.scalar_type()), layout).t());
    }
    if (context->needs_input_grad(1)) {
      result[1] = WeightGradient(weight, layout, saved[0], gradient);
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      result[2] = gradient.sum(0);
    }
    return result;
  }
};

at::ScalarType TypeOfProduct(const at::Tensor& rows, const at::Tensor& weight) {
  const at::DeviceType device = rows.device().type();
  if (at::autocast::is_autocast_enabled(device) && at::autocast::is_eligible(rows, device)) {
    return at::autocast::get_autocast_dtype(device);
  }
  ZEROD_REQUIRE(rows.dtype() == weight.dtype(), "a linear layer of ", weight.dtype(),
                " was given an input of ", rows.dtype());
  return weight.scalar_type();
}

}  // namespace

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

at::Tensor ApplyLinear(const at::Tensor& rows, const at::Tensor& weight, const at::Tensor& bias,
                       WeightLayout layout) {
  // A C++ autograd function cannot run under functorch. A transform's graph may also be
  // differentiated again, outside any unit, so it gets a weight of its own.
  if (InsideTransform()) {
    return at::linear(rows, InOut(weight.clone(), layout).t(), bias);
  }
  const at::ScalarType type = TypeOfProduct(rows, weight);
  return LinearFunction::apply(
      rows.to(type), weight, bias.defined() ? std::optional(bias.to(type)) : std::nullopt, layout);
}

}  // namespace zerod
