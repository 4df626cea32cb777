// The built-in models. They use the engine through include/zerod/ alone.

#ifndef ZEROD_MODELS_LM_CAUSAL_LM_H_
#define ZEROD_MODELS_LM_CAUSAL_LM_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <memory>
#include <optional>
#include <vector>

#include "models/lm/examples.h"
#include "models/lm/vocabulary.h"
#include "models/spec/model_spec.h"
#include "zerod/engine.h"
#include "zerod/fp8.h"

namespace zerod {

struct ModelOptions {
  bool recompute = false;         // Each block.
  std::optional<Fp8Options> fp8;  // For the blocks' linear layers.
};

// Its parameters are those of ListParameters().
class CausalLm : public torch::nn::Module {
 public:
  // `ids` and `targets` are vectors on the host, wherever the model is. A target is the token that
  // should follow, or negative. Returns the sum of the targets' cross-entropies; see
  // NextTokenLoss() for when it is there.
  at::Tensor forward(const at::Tensor& ids, const at::Tensor& targets, const Examples& examples) {
    return ends_.Loss(Hidden(ids, examples), targets);
  }
  // [tokens, vocabulary]. Training never holds them whole.
  at::Tensor Logits(const at::Tensor& ids, const Examples& examples) {
    return ends_.Logits(Hidden(ids, examples));
  }

 protected:
  // The output layer's input, [tokens, hidden].
  virtual at::Tensor Hidden(const at::Tensor& ids, const Examples& examples) = 0;

  TokenEnds ends_;
};

// Build it in an EmptyScope: its initial values are not the model's.
std::shared_ptr<CausalLm> MakeCausalLm(const ModelSpec& spec, const ModelOptions& options);

// Biases and the norms' weights.
ParameterGroup ParametersWithoutDecay(const CausalLm& model);

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_CAUSAL_LM_H_
