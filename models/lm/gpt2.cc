#include <ATen/ATen.h>

#include <cmath>
#include <string>
#include <vector>

#include "engine/nn/remade_input.h"
#include "models/lm/families.h"
#include "models/lm/layers.h"
#include "models/lm/vocabulary.h"
#include "zerod/recompute.h"
#include "zerod/unit.h"

namespace zerod {
namespace {

class Gpt2Block : public torch::nn::Module {
 public:
  Gpt2Block(const ModelSpec& spec, const ModelOptions& options, int64_t layer)
      : spec_(spec), recompute_(options.recompute) {
    const auto add = [&](Module& scope, const char* name, int64_t in, int64_t out) {
      return AddProjection(scope, name, {in, out}, WeightLayout::kInOut, options);
    };
    attention_norm_ = register_module("ln_1", std::make_shared<Norm>(spec));
    Module& attention = AddScope(*this, "attn");
    qkv_ = add(attention, "c_attn", spec.hidden, 3 * spec.hidden);
    attention_out_ = add(attention, "c_proj", spec.hidden, spec.hidden);
    mlp_norm_ = register_module("ln_2", std::make_shared<Norm>(spec));
    Module& mlp = AddScope(*this, "mlp");
    up_ = add(mlp, "c_fc", spec.hidden, spec.intermediate);
    down_ = add(mlp, "c_proj", spec.intermediate, spec.hidden);

    if (spec.scale_attention) attention_scale_ /= std::sqrt(spec.head_dim);
    if (spec.scale_attention_by_layer) attention_scale_ /= static_cast<double>(layer + 1);
  }

  at::Tensor forward(const at::Tensor& x, const Examples& examples) {
    if (!recompute_) return Compute(x, examples);
    return Recompute([this, examples](const at::Tensor& input) { return Compute(input, examples); },
                     x);
  }

 private:
  at::Tensor Compute(at::Tensor x, const Examples& examples) {
    x = x + Dropout(attention_out_->forward(Attend(x, examples)));
    const at::Tensor up = ApplyToRemade([this, x] { return mlp_norm_->forward(x); }, {&*up_})[0];
    return x + Dropout(ApplyToRemade([this, up] { return Activate(spec_.activation, up); },
                                     {&*down_})[0]);
  }

  at::Tensor Attend(const at::Tensor& x, const Examples& examples) {
    const std::vector<at::Tensor> qkv =
        ApplyToRemade([this, x] { return attention_norm_->forward(x); }, {&*qkv_})[0].split(
            spec_.hidden, -1);
    return CausalAttention(SplitHeads(qkv[0], spec_.heads), SplitHeads(qkv[1], spec_.heads),
                           SplitHeads(qkv[2], spec_.heads), examples,
                           {attention_scale_, is_training() ? spec_.attention_dropout : 0});
  }

  at::Tensor Dropout(const at::Tensor& x) {
    return at::dropout(x, spec_.residual_dropout, is_training());
  }

  ModelSpec spec_;
  bool recompute_;
  double attention_scale_ = 1;
  std::shared_ptr<Norm> attention_norm_, mlp_norm_;
  std::shared_ptr<LinearImpl> qkv_, attention_out_, up_, down_;
};

class Gpt2 : public CausalLm {
 public:
  Gpt2(const ModelSpec& spec, const ModelOptions& options) : dropout_(spec.embedding_dropout) {
    Module& body = AddScope(*this, "transformer");
    ends_ = TokenEnds(*this, body, "wte", spec, std::nullopt);
    positions_ =
        body.register_module("wpe", std::make_shared<Vocabulary>(spec.max_positions, spec.hidden));
    Module& list = AddScope(body, "h");
    for (int64_t layer = 0; layer < spec.layers; ++layer) {
      blocks_.push_back(
          list.register_module(std::to_string(layer), MakeUnit<Gpt2Block>(spec, options, layer)));
    }
    norm_ = body.register_module("ln_f", std::make_shared<Norm>(spec));
  }

 private:
  at::Tensor Hidden(const at::Tensor& ids, const Examples& examples) override {
    at::Tensor x = ends_.Embed(ids) + positions_->forward(examples.Positions(at::kCPU));
    x = at::dropout(x, dropout_, is_training());
    for (const auto& block : blocks_) x = block->forward(x, examples);
    return norm_->forward(x);
  }

  double dropout_;
  std::shared_ptr<Vocabulary> positions_;
  std::vector<std::shared_ptr<Unit<Gpt2Block>>> blocks_;
  std::shared_ptr<Norm> norm_;
};

}  // namespace

std::shared_ptr<CausalLm> MakeGpt2(const ModelSpec& spec, const ModelOptions& options) {
  return std::make_shared<Gpt2>(spec, options);
}

}  // namespace zerod
