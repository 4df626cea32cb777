#include "models/lm/layers.h"

#include <ATen/ATen.h>

#include "absl/strings/str_split.h"
#include "engine/nn/fused.h"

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

at::Tensor Activate(ModelSpec::Activation activation, const at::Tensor& x,
                    const at::Tensor& factor) {
  using enum ModelSpec::Activation;
  if (activation == kSilu) return fused::Activate(kernels::kSilu, x, factor);
  if (activation == kGeluTanh) return fused::Activate(kernels::kGeluTanh, x, factor);
  const at::Tensor value = activation == kRelu ? at::relu(x) : at::gelu(x);
  return factor.defined() ? value * factor : value;
}

at::Tensor SplitHeads(const at::Tensor& x, int64_t heads) {
  return x.unflatten(-1, {heads, x.size(-1) / heads});
}

Norm::Norm(const ModelSpec& spec, int64_t width)
    : eps_(spec.norm_eps), weight_(register_parameter("weight", at::empty(width))) {
  if (spec.family->layer_norm) bias_ = register_parameter("bias", at::empty(width));
}

at::Tensor Norm::forward(const at::Tensor& x) { return fused::Normalize(x, weight_, bias_, eps_); }

}  // namespace zerod
