#include "engine/nn/fused.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <limits>
#include <optional>

#include "engine/kernels/layer_kernels.h"
#include "engine/torch_compat/operators.h"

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
                            const at::Tensor& cos_sin) {
    context->save_for_backward({cos_sin});
    return kernels::Rotate(heads, cos_sin, /*inverse=*/false);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    return {kernels::Rotate(Incoming(gradients), saved[0], /*inverse=*/true), {}};
  }
};

struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  static at::Tensor Wide(const at::Tensor& tensor) { return tensor.to(at::kFloat); }

  static std::optional<at::Tensor> Additive(const at::Tensor& mask) {
    if (!mask.defined()) return std::nullopt;
    return at::full(mask.sizes(), -std::numeric_limits<float>::infinity()).masked_fill_(mask, 0);
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& queries,
                            const at::Tensor& keys, const at::Tensor& values,
                            const std::optional<at::Tensor>& mask, double scale) {
    const auto [wide, log_sums] = CpuFlashAttention(Wide(queries), Wide(keys), Wide(values),
                                                    Additive(mask.value_or(at::Tensor())), scale);
    at::Tensor output = wide.to(queries.scalar_type());
    context->save_for_backward(
        {queries, keys, values, output, log_sums, mask.value_or(at::Tensor())});
    context->saved_data["scale"] = scale;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto [queries, keys, values] = CpuFlashAttentionBackward(
        Wide(gradients[0]), Wide(saved[0]), Wide(saved[1]), Wide(saved[2]), Wide(saved[3]),
        saved[4], Additive(saved[5]), context->saved_data["scale"].toDouble());
    return {queries, keys, values, {}, {}};  // Autograd rounds them.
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

at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& cos_sin) {
  return RotationFunction::apply(heads.contiguous(), cos_sin);
}

at::Tensor WidenedAttention(const at::Tensor& queries, const at::Tensor& keys,
                            const at::Tensor& values, const std::optional<at::Tensor>& mask,
                            double scale) {
  return AttentionFunction::apply(queries, keys, values, mask, scale);
}

}  // namespace zerod::fused
