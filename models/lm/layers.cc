#include "models/lm/layers.h"

#include <ATen/ATen.h>

#include "absl/strings/str_split.h"
#include "engine/nn/linear_function.h"
#include "engine/nn/recomputed_input.h"

namespace zerod {

torch::nn::Module& Scope(torch::nn::Module& root, std::string_view path) {
  torch::nn::Module* scope = &root;
  for (const std::string_view part : absl::StrSplit(path, '.', absl::SkipEmpty())) {
    const std::string name(part);
    if (!scope->named_children().contains(name)) {
      scope->register_module(name, std::make_shared<torch::nn::Module>("Scope"));
    }
    scope = scope->named_children()[name].get();
  }
  return *scope;
}

at::Tensor ActivateAndApply(ModelSpec::Activation activation, bool gated, const at::Tensor& x,
                            LinearImpl& layer) {
  using enum ModelSpec::Activation;
  const bool is_fused = activation == kSilu || activation == kGeluTanh;
  const auto activate = [=] {
    if (is_fused) {
      return fused::Activate(activation == kSilu ? kernels::kSilu : kernels::kGeluTanh, gated, x);
    }
    const std::vector<at::Tensor> halves = gated ? x.chunk(2, -1) : std::vector{x};
    // Unlike relu(), this keeps its input for backward, and not its result.
    const at::Tensor value =
        activation == kRelu ? at::threshold(halves[0], 0, 0) : at::gelu(halves[0]);
    return gated ? value * halves[1] : value;
  };
  const at::Tensor input = activate();
  at::Tensor output = ApplyTogether({&layer}, input);
  Forget(input, activate, /*comes_back=*/is_fused);
  return output;
}

Norm::Norm(const ModelSpec& spec, int64_t width)
    : eps_(spec.norm_eps),
      offset_(spec.family->norm_offset),
      weight_(register_parameter("weight", at::empty(width))) {
  if (spec.family->layer_norm) bias_ = register_parameter("bias", at::empty(width));
}

fused::Normalized Norm::forward(const at::Tensor& x, const at::Tensor& addend) {
  return fused::Normalize(x, addend, weight_, bias_, eps_, offset_);
}

}  // namespace zerod
