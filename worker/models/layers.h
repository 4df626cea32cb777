// Parts that the model families share.

#ifndef ZEROD_WORKER_MODELS_LAYERS_H_
#define ZEROD_WORKER_MODELS_LAYERS_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <memory>
#include <string>

#include "core/model_spec.h"
#include "worker/models/causal_lm.h"
#include "zerod/linear.h"

namespace zerod {

// Registers an empty module, which gives its children a level in their names.
torch::nn::Module& AddScope(torch::nn::Module& parent, const std::string& name);

// Registers a linear layer of a block, in FP8 if the options say so.
std::shared_ptr<LinearImpl> AddProjection(torch::nn::Module& parent, const std::string& name,
                                          const torch::nn::LinearOptions& shape,
                                          WeightLayout layout, const ModelOptions& options);

at::Tensor Activate(ModelSpec::Activation activation, const at::Tensor& x);

// [rows, tokens, heads * width] to [rows, heads, tokens, width].
at::Tensor SplitHeads(const at::Tensor& x, int64_t heads);

// Takes split heads, and returns them joined. Keys and values may have fewer heads than queries.
// Padding is on the right, where no real token looks, so there is no mask.
at::Tensor CausalAttention(const at::Tensor& queries, const at::Tensor& keys,
                           const at::Tensor& values, double scale, double dropout);

// LayerNorm for GPT-2, and RMSNorm for Llama.
class Norm : public torch::nn::Module {
 public:
  explicit Norm(const ModelSpec& spec);
  at::Tensor forward(const at::Tensor& x);

 private:
  double eps_;
  at::Tensor weight_;
  at::Tensor bias_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_MODELS_LAYERS_H_
