// The two ends of a language model: the embedding, and the output layer with its loss.

#ifndef ZEROD_MODELS_LM_VOCABULARY_H_
#define ZEROD_MODELS_LM_VOCABULARY_H_

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "models/spec/model_spec.h"
#include "zerod/unit.h"

namespace zerod {

// A table with a vector for each token: an embedding, an output layer, or both. It is a model's
// largest tensor, so its gradient is only ever built in the engine's buffer.
class Vocabulary : public torch::nn::Module {
 public:
  // Looking up `padding` gives its row no gradient.
  // The rows of `own_rows` come from a small parameter of their own, which can be trained alone.
  Vocabulary(int64_t tokens, int64_t width, std::optional<int64_t> padding = std::nullopt,
             const std::set<int32_t>& own_rows = {});

  // The lookup. Keep `ids`, and the targets below, on the host even if the table is on a GPU: they
  // are checked and sorted there, and fetching them would wait for the device.
  at::Tensor forward(const at::Tensor& ids);

  // The output layer.
  at::Tensor Logits(const at::Tensor& hidden) const;

  // The output layer and the summed cross-entropy, over the positions whose target is not negative.
  // It takes a chunk of positions at a time, so the full logits never exist.
  //
  // The loss arrives late: with gradients on, backward does all the work and only then fills in the
  // result. That way a chunk's logits are computed once, and serve both loss and gradient.
  at::Tensor NextTokenLoss(const at::Tensor& hidden, const at::Tensor& targets);

  struct Chunking {
    int64_t elements = 0;  // Logits in a chunk, at most.
    // Rows of logits begin on a multiple of this. The tokens past the last multiple get small
    // products of their own, so that the large ones have no odd side.
    int64_t alignment = 1;
  };
  std::optional<Chunking> chunking;  // By default, what suits the device.

 private:
  at::Tensor weight_;
  std::optional<int64_t> padding_;
  std::vector<int64_t> own_ids_;  // Rising.
  at::Tensor own_rows_;           // Undefined if there are none.
};

// A model's embedding and its output layer. Apart, each is a unit. Tied, the table is in the root
// unit, whose call spans both uses.
class TokenEnds {
 public:
  TokenEnds() = default;
  // Registers the embedding in `body`, and an untied output layer in `model`.
  TokenEnds(torch::nn::Module& model, torch::nn::Module& body, const ModelSpec& spec,
            const std::set<std::string>& token_rows);

  at::Tensor Embed(const at::Tensor& ids) const;
  at::Tensor Logits(const at::Tensor& hidden) const;
  at::Tensor Loss(const at::Tensor& hidden, const at::Tensor& targets) const;

 private:
  std::shared_ptr<Vocabulary> tied_;
  std::shared_ptr<Unit<Vocabulary>> embedding_;
  std::shared_ptr<Unit<Vocabulary>> head_;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_LM_VOCABULARY_H_
