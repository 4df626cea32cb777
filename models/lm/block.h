// The transformer block of every built-in model.

#ifndef ZEROD_MODELS_LM_BLOCK_H_
#define ZEROD_MODELS_LM_BLOCK_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <initializer_list>
#include <map>
#include <memory>
#include <vector>

#include "models/lm/causal_lm.h"
#include "models/lm/layers.h"
#include "zerod/linear.h"

namespace zerod {

class Block : public torch::nn::Module {
 public:
  Block(const ModelSpec& spec, const ModelOptions& options, int64_t index);

  // `cos_sin` is for RoPE, and undefined without it.
  at::Tensor forward(const at::Tensor& x, const Examples& examples, const at::Tensor& cos_sin);

 private:
  at::Tensor Compute(at::Tensor x, const Examples& examples, const at::Tensor& cos_sin);
  at::Tensor Attend(const at::Tensor& x, const Examples& examples, const at::Tensor& cos_sin);
  at::Tensor FeedForward(const at::Tensor& x);
  // Applies those of `roles` that the block has to the normalized `x`.
  std::vector<at::Tensor> Project(LayerRole norm, const at::Tensor& x,
                                  std::initializer_list<LayerRole> roles);

  ModelSpec spec_;
  bool recompute_;
  int64_t window_;
  double attention_scale_ = 1;
  std::map<LayerRole, std::shared_ptr<Norm>> norms_;
  std::map<LayerRole, std::shared_ptr<LinearImpl>> linears_;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_BLOCK_H_
