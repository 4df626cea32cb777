// Parts that the model families share.

#ifndef ZEROD_MODELS_LM_LAYERS_H_
#define ZEROD_MODELS_LM_LAYERS_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <memory>
#include <string>

#include "models/lm/causal_lm.h"
#include "models/lm/examples.h"
#include "models/spec/model_spec.h"
#include "zerod/linear.h"

namespace zerod {

// Registers an empty module, which gives its children a level in their names.
torch::nn::Module& AddScope(torch::nn::Module& parent, const std::string& name);

// Registers a linear layer of a block, in FP8 if the options say so.
std::shared_ptr<LinearImpl> AddProjection(torch::nn::Module& parent, const std::string& name,
                                          const torch::nn::LinearOptions& shape,
                                          WeightLayout layout, const ModelOptions& options);

// Times `factor`, if that is defined.
at::Tensor Activate(ModelSpec::Activation activation, const at::Tensor& x,
                    const at::Tensor& factor = {});

// [tokens, heads * width] to [tokens, heads, width].
at::Tensor SplitHeads(const at::Tensor& x, int64_t heads);

struct AttentionOptions {
  double scale = 1;
  double dropout = 0;
  int64_t window = 0;  // How many tokens a query sees, its own among them. 0: all.
};

// Takes split heads, and returns them joined. Keys and values may have fewer heads than queries.
at::Tensor CausalAttention(const at::Tensor& queries, const at::Tensor& keys,
                           const at::Tensor& values, const Examples& examples,
                           const AttentionOptions& options);

// LayerNorm for GPT-2, and RMSNorm for Llama.
class Norm : public torch::nn::Module {
 public:
  explicit Norm(const ModelSpec& spec) : Norm(spec, spec.hidden) {}
  Norm(const ModelSpec& spec, int64_t width);
  at::Tensor forward(const at::Tensor& x);

 private:
  double eps_;
  at::Tensor weight_;
  at::Tensor bias_;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_LAYERS_H_
