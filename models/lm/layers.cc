#include "models/lm/layers.h"

#include <ATen/ATen.h>

#include "engine/nn/fused.h"
#include "zerod/fp8.h"

namespace zerod {

torch::nn::Module& AddScope(torch::nn::Module& parent, const std::string& name) {
  return *parent.register_module(name, std::make_shared<torch::nn::Module>("Scope"));
}

std::shared_ptr<LinearImpl> AddProjection(torch::nn::Module& parent, const std::string& name,
                                          const torch::nn::LinearOptions& shape,
                                          WeightLayout layout, const ModelOptions& options) {
  return parent.register_module<LinearImpl>(
      name, options.fp8 ? std::make_shared<Fp8LinearImpl>(shape, *options.fp8, layout)
                        : std::make_shared<LinearImpl>(shape, layout));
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
  if (spec.family == ModelSpec::Family::kGpt2) {
    bias_ = register_parameter("bias", at::empty(width));
  }
}

at::Tensor Norm::forward(const at::Tensor& x) { return fused::Normalize(x, weight_, bias_, eps_); }

}  // namespace zerod
