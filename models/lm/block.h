// The transformer block of every built-in model.

#ifndef ZEROD_MODELS_LM_BLOCK_H_
#define ZEROD_MODELS_LM_BLOCK_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <tuple>

#include "models/lm/causal_lm.h"
#include "models/lm/layers.h"
#include "zerod/linear.h"

namespace zerod {

// The residual stream is `sum + addend`: a branch's output waits for the next norm, which adds it
// as it reads. `addend` may be undefined.
struct ResidualStream {
  auto tensors() { return std::tie(sum, addend); }

  at::Tensor sum;
  at::Tensor addend;
};

class Block : public torch::nn::Module {
 public:
  Block(const ModelSpec& spec, const ModelOptions& options, int64_t index);

  // `cos_sin` is for RoPE, and undefined without it.
  ResidualStream forward(const ResidualStream& x, const Examples& examples,
                         const at::Tensor& cos_sin);

 private:
  ResidualStream Compute(ResidualStream x, const Examples& examples, const at::Tensor& cos_sin);
  // Adds a branch to the stream. `branch` gets the normalized stream, for linear layers alone.
  ResidualStream AddBranch(LayerRole norm, LayerRole out_norm, const ResidualStream& x,
                           const std::function<at::Tensor(const at::Tensor&)>& branch);
  kernels::AttentionInputs MakeHeads(const at::Tensor& normalized, const at::Tensor& cos_sin);
  // The outputs, side by side, of those of `roles` that the block has.
  at::Tensor Project(const at::Tensor& rows, std::initializer_list<LayerRole> roles);

  ModelSpec spec_;
  bool recompute_;
  int64_t window_;
  double attention_scale_ = 1;
  std::map<LayerRole, std::shared_ptr<Norm>> norms_;
  std::map<LayerRole, std::shared_ptr<LinearImpl>> linears_;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_BLOCK_H_
