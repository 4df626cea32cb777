// The built-in models' small parts.

#ifndef ZEROD_MODELS_LM_LAYERS_H_
#define ZEROD_MODELS_LM_LAYERS_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "engine/nn/fused.h"
#include "models/lm/examples.h"
#include "models/spec/model_spec.h"
#include "zerod/linear.h"

namespace zerod {

// The module at a dotted path below `root`. Empty modules are registered where there are none.
torch::nn::Module& Scope(torch::nn::Module& root, std::string_view path);

// register_module(), at a dotted path.
template <typename M>
std::shared_ptr<M> Register(torch::nn::Module& root, std::string_view path,
                            std::shared_ptr<M> module) {
  const size_t name = path.rfind('.') + 1;
  return Scope(root, path.substr(0, name))
      .register_module(std::string(path.substr(name)), std::move(module));
}

// The activation of `x`, and then `layer`. If `gated`, the second half of each row of `x` is a
// factor. The activation is not kept for backward.
at::Tensor ActivateAndApply(ModelSpec::Activation activation, bool gated, const at::Tensor& x,
                            LinearImpl& layer);

struct AttentionOptions {
  double scale = 1;
  double dropout = 0;
  int64_t window = 0;  // How many tokens a query sees, its own among them. 0: all.
};

// Takes [tokens, heads, width], and returns [tokens, heads * width]. Keys and values may have fewer
// heads than queries.
at::Tensor CausalAttention(const at::Tensor& queries, const at::Tensor& keys,
                           const at::Tensor& values, const Examples& examples,
                           const AttentionOptions& options);

// LayerNorm or RMSNorm, as the family has it.
class Norm : public torch::nn::Module {
 public:
  Norm(const ModelSpec& spec, int64_t width);
  // Of `x`, plus `addend` if that is defined.
  fused::Normalized forward(const at::Tensor& x, const at::Tensor& addend = {});
  at::ScalarType dtype() const { return weight_.scalar_type(); }

 private:
  double eps_;
  double offset_;
  at::Tensor weight_;
  at::Tensor bias_;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_LAYERS_H_
