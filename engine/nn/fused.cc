#include "engine/nn/fused.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <optional>

#include "engine/kernels/layer_kernels.h"
#include "engine/nn/recomputed_input.h"

namespace zerod::fused {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Autograd takes no undefined tensor as an input.
std::optional<at::Tensor> IfDefined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor.contiguous()) : std::nullopt;
}

at::Tensor Incoming(const at::Tensor& gradient) {
  TORCH_CHECK(!at::GradMode::is_enabled(), "a fused layer has no second derivative");
  return gradient.defined() ? gradient.contiguous() : gradient;
}

struct NormFunction : torch::autograd::Function<NormFunction> {
  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const std::optional<at::Tensor>& addend, const at::Tensor& weight,
                               const std::optional<at::Tensor>& bias, double eps,
                               double weight_offset) {
    const auto [output, moments, sum] = kernels::Normalize(
        input, addend.value_or(at::Tensor()), weight, bias.value_or(at::Tensor()),
        static_cast<float>(eps), static_cast<float>(weight_offset));
    context->set_materialize_grads(false);
    context->save_for_backward({sum, weight, moments});
    context->saved_data["has_addend"] = addend.has_value();
    context->saved_data["has_bias"] = bias.has_value();
    context->saved_data["weight_offset"] = weight_offset;
    return {output, sum};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    kernels::NormGradients result{gradients[1]};
    if (gradients[0].defined()) {
      result = kernels::NormalizeBackward(
          Incoming(gradients[0]), Incoming(gradients[1]), saved[0], saved[1], saved[2],
          context->saved_data["has_bias"].toBool(),
          static_cast<float>(context->saved_data["weight_offset"].toDouble()));
    }
    const bool has_addend = context->saved_data["has_addend"].toBool();
    return {
        result.input, has_addend ? result.input : at::Tensor(), result.weight, result.bias, {}, {}};
  }
};

struct ActivationFunction : torch::autograd::Function<ActivationFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            kernels::SigmoidUnit unit, bool gated) {
    at::Tensor output = kernels::Activate(unit, gated, input);
    context->save_for_backward({input, output});
    context->saved_data["linear"] = unit.linear;
    context->saved_data["cubic"] = unit.cubic;
    context->saved_data["gated"] = gated;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const kernels::SigmoidUnit unit{static_cast<float>(context->saved_data["linear"].toDouble()),
                                    static_cast<float>(context->saved_data["cubic"].toDouble())};
    const at::Tensor gradient = Incoming(gradients[0]);
    const at::Tensor output = IsAwaited(saved[1]) ? at::empty_like(gradient) : at::Tensor();
    const at::Tensor input_gradient = kernels::ActivateBackward(
        unit, context->saved_data["gated"].toBool(), gradient, saved[0], output);
    if (output.defined()) Restore(saved[1], output);
    return {input_gradient, {}, {}};
  }
};

at::Tensor Rotated(const at::Tensor& heads, const at::Tensor& cos_sin, bool inverse) {
  at::Tensor output = at::empty_like(heads);
  kernels::Rotate(output, heads, cos_sin, inverse);
  return output;
}

struct RotationFunction : torch::autograd::Function<RotationFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& heads,
                            const at::Tensor& cos_sin) {
    context->save_for_backward({cos_sin});
    return Rotated(heads, cos_sin, /*inverse=*/false);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {Rotated(Incoming(gradients[0]), context->get_saved_variables()[0], /*inverse=*/true),
            {}};
  }
};

struct SplitFunction : torch::autograd::Function<SplitFunction> {
  static variable_list Split(const at::Tensor& heads, int64_t key_heads) {
    return heads.split_with_sizes({heads.size(1) - 2 * key_heads, key_heads, key_heads}, 1);
  }

  static variable_list forward(AutogradContext* context, const at::Tensor& heads, int64_t key_heads,
                               const at::Tensor& cos_sin) {
    context->save_for_backward({cos_sin});
    const at::Tensor turned = heads.narrow(1, 0, heads.size(1) - key_heads);
    kernels::Rotate(turned, turned, cos_sin, /*inverse=*/false);
    return Split(heads, key_heads);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor cos_sin = context->get_saved_variables()[0];
    std::vector<int64_t> shape = gradients[0].sizes().vec();
    shape[1] += 2 * gradients[1].size(1);
    const at::Tensor all = gradients[0].new_empty(shape);
    const variable_list parts = Split(all, gradients[1].size(1));
    for (const int i : {0, 1}) {
      kernels::Rotate(parts[i], Incoming(gradients[i]), cos_sin, /*inverse=*/true);
    }
    parts[2].copy_(gradients[2]);
    return {all, {}, {}};
  }
};

struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& queries,
                            const at::Tensor& keys, const at::Tensor& values,
                            const kernels::AttentionSettings& settings) {
    context->save_for_backward({queries, keys, values});
    const auto& [lengths, window, scale, dropout, seed] = settings;
    context->saved_data["settings"] = std::tuple(lengths, window, scale, dropout, seed);
    return kernels::Attend({queries, keys, values}, settings);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto& settings = context->saved_data["settings"].toTupleRef().elements();
    const auto [queries, keys, values] = kernels::AttendBackward(
        Incoming(gradients[0]), {saved[0], saved[1], saved[2]},
        {settings[0].toIntVector(), settings[1].toInt(), settings[2].toDouble(),
         settings[3].toDouble(), settings[4].toInt()});
    return {queries, keys, values, {}};
  }
};

}  // namespace

Normalized Normalize(const at::Tensor& input, const at::Tensor& addend, const at::Tensor& weight,
                     const at::Tensor& bias, double eps, double weight_offset) {
  const variable_list results = NormFunction::apply(input.contiguous(), IfDefined(addend), weight,
                                                    IfDefined(bias), eps, weight_offset);
  return {results[0], results[1]};
}

at::Tensor Activate(kernels::SigmoidUnit unit, bool gated, const at::Tensor& input) {
  return ActivationFunction::apply(input.contiguous(), unit, gated);
}

at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& cos_sin) {
  return RotationFunction::apply(heads.contiguous(), cos_sin);
}

kernels::AttentionInputs SplitAndRotate(const at::Tensor& heads, int64_t key_heads,
                                        const at::Tensor& cos_sin) {
  const variable_list parts = SplitFunction::apply(heads, key_heads, cos_sin);
  return {parts[0], parts[1], parts[2]};
}

at::Tensor Attend(const kernels::AttentionInputs& inputs,
                  const kernels::AttentionSettings& settings) {
  return AttentionFunction::apply(inputs.queries, inputs.keys, inputs.values, settings);
}

}  // namespace zerod::fused
