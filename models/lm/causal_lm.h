// The built-in models: one decoder, built as a ModelSpec says. It uses the engine as any module
// does.

#ifndef ZEROD_MODELS_LM_CAUSAL_LM_H_
#define ZEROD_MODELS_LM_CAUSAL_LM_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "models/lm/examples.h"
#include "models/lm/vocabulary.h"
#include "models/spec/model_spec.h"
#include "zerod/engine.h"
#include "zerod/fp8.h"
#include "zerod/unit.h"

namespace zerod {

struct ModelOptions {
  bool recompute = false;         // Each block.
  std::optional<Fp8Options> fp8;  // For the blocks' linear layers.
  // Those of TokenTables() in which the rows of the spec's trained tokens are a parameter apart.
  std::set<std::string> token_rows;
};

class Block;
class Norm;

// Its parameters are those of ListParameters().
class CausalLm : public torch::nn::Module {
 public:
  // Build it in an EmptyScope: its initial values are not the model's.
  CausalLm(const ModelSpec& spec, const ModelOptions& options);
  ~CausalLm() override;

  // `ids` and `targets` are vectors on the host, wherever the model is. A target is the token that
  // should follow, or negative. Returns the sum of the targets' cross-entropies; see
  // NextTokenLoss() for when it is there.
  at::Tensor forward(const at::Tensor& ids, const at::Tensor& targets, const Examples& examples) {
    return ends_.Loss(Hidden(ids, examples), targets);
  }
  // [tokens, vocabulary]. Training never holds all of them.
  at::Tensor Logits(const at::Tensor& ids, const Examples& examples) {
    return ends_.Logits(Hidden(ids, examples));
  }

 private:
  // The output layer's input, [tokens, hidden].
  at::Tensor Hidden(const at::Tensor& ids, const Examples& examples);

  ModelSpec spec_;
  TokenEnds ends_;
  std::shared_ptr<Vocabulary> positions_;  // Null with RoPE.
  std::vector<std::shared_ptr<Unit<Block>>> blocks_;
  std::shared_ptr<Norm> norm_;
};

// Biases and the norms' weights.
ParameterGroup ParametersWithoutDecay(const CausalLm& model);

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_CAUSAL_LM_H_
