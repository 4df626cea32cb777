#include "worker/nn/fused.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <optional>

#include "worker/kernels/layer_kernels.h"

namespace zerod::fused {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Autograd takes no undefined tensor as an input.
std::optional<at::Tensor> IfDefined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor.contiguous()) : std::nullopt;
}

at::Tensor Incoming(const variable_list& gradients) {
  TORCH_CHECK(!at::GradMode::is_enabled(), "a fused layer has no second derivative");
  return gradients[0].contiguous();
}

struct NormFunction : torch::autograd::Function<NormFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            double eps) {
    const auto [output, moments] =
        kernels::Normalize(input, weight, bias.value_or(at::Tensor()), static_cast<float>(eps));
    context->save_for_backward({input, weight, moments});
    context->saved_data["has_bias"] = bias.has_value();
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto [input, weight, bias] =
        kernels::NormalizeBackward(Incoming(gradients), saved[0], saved[1], saved[2],
                                   context->saved_data["has_bias"].toBool());
    return {input, weight, bias, {}};
  }
};

struct ActivationFunction : torch::autograd::Function<ActivationFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& factor, kernels::SigmoidUnit unit) {
    context->save_for_backward({input, factor.value_or(at::Tensor())});
    context->saved_data["linear"] = unit.linear;
    context->saved_data["cubic"] = unit.cubic;
    return kernels::Activate(unit, input, factor.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const kernels::SigmoidUnit unit{static_cast<float>(context->saved_data["linear"].toDouble()),
                                    static_cast<float>(context->saved_data["cubic"].toDouble())};
    const auto [input, factor] =
        kernels::ActivateBackward(unit, Incoming(gradients), saved[0], saved[1]);
    return {input, factor, {}};
  }
};

struct RotationFunction : torch::autograd::Function<RotationFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& heads,
                            const at::Tensor& turns) {
    context->save_for_backward({turns});
    return kernels::Rotate(heads, turns, /*inverse=*/false);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    return {kernels::Rotate(Incoming(gradients), saved[0], /*inverse=*/true), {}};
  }
};

}  // namespace

at::Tensor Normalize(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     double eps) {
  return NormFunction::apply(input.contiguous(), weight, IfDefined(bias), eps);
}

at::Tensor Activate(kernels::SigmoidUnit unit, const at::Tensor& input, const at::Tensor& factor) {
  return ActivationFunction::apply(input.contiguous(), IfDefined(factor), unit);
}

at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& turns) {
  return RotationFunction::apply(heads.contiguous(), turns);
}

}  // namespace zerod::fused
