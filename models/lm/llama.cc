#include <ATen/ATen.h>

#include <cmath>
#include <string>
#include <vector>

#include "engine/kernels/upload.h"
#include "engine/nn/fused.h"
#include "engine/nn/remade_input.h"
#include "models/lm/families.h"
#include "models/lm/layers.h"
#include "models/lm/vocabulary.h"
#include "zerod/recompute.h"
#include "zerod/unit.h"

namespace zerod {
namespace {

// Rotary position embedding: each token's cosines and sines, for fused::Rotate().
at::Tensor Turns(const ModelSpec& spec, const at::Tensor& positions) {
  const at::TensorOptions fp32 = at::kFloat;
  const at::Tensor frequencies =
      1 / at::pow(spec.rope_theta, at::arange(0, spec.head_dim, 2, fp32) / spec.head_dim) *
      at::tensor(spec.rope_scales).to(fp32);
  const at::Tensor angles = at::outer(
      positions.to(at::kFloat), kernels::Upload<float>({frequencies.const_data_ptr<float>(),
                                                        static_cast<size_t>(frequencies.numel())},
                                                       positions.device()));
  return at::cat({angles.cos(), angles.sin()}, 1) * spec.rope_gain;
}

class LlamaBlock : public torch::nn::Module {
 public:
  LlamaBlock(const ModelSpec& spec, const ModelOptions& options, int64_t layer)
      : spec_(spec), window_(spec.windows[layer]), recompute_(options.recompute) {
    const auto add = [&](Module& scope, const char* name, int64_t in, int64_t out, bool bias) {
      return AddProjection(scope, name, torch::nn::LinearOptions(in, out).bias(bias),
                           WeightLayout::kOutIn, options);
    };
    Module& attention = AddScope(*this, "self_attn");
    const int64_t width = spec.heads * spec.head_dim;
    const int64_t kv_width = spec.kv_heads * spec.head_dim;
    query_ = add(attention, "q_proj", spec.hidden, width, spec.qkv_bias);
    key_ = add(attention, "k_proj", spec.hidden, kv_width, spec.qkv_bias);
    value_ = add(attention, "v_proj", spec.hidden, kv_width, spec.qkv_bias);
    attention_out_ = add(attention, "o_proj", width, spec.hidden, spec.attention_out_bias);
    if (spec.qk_norm) {
      query_norm_ =
          attention.register_module("q_norm", std::make_shared<Norm>(spec, spec.head_dim));
      key_norm_ = attention.register_module("k_norm", std::make_shared<Norm>(spec, spec.head_dim));
    }
    Module& mlp = AddScope(*this, "mlp");
    gate_ = add(mlp, "gate_proj", spec.hidden, spec.intermediate, spec.mlp_bias);
    up_ = add(mlp, "up_proj", spec.hidden, spec.intermediate, spec.mlp_bias);
    down_ = add(mlp, "down_proj", spec.intermediate, spec.hidden, spec.mlp_bias);
    attention_norm_ = register_module("input_layernorm", std::make_shared<Norm>(spec));
    mlp_norm_ = register_module("post_attention_layernorm", std::make_shared<Norm>(spec));
  }

  at::Tensor forward(const at::Tensor& x, const Examples& examples, const at::Tensor& turns) {
    if (!recompute_) return Compute(x, examples, turns);
    return Recompute([this, examples,
                      turns](const at::Tensor& input) { return Compute(input, examples, turns); },
                     x);
  }

 private:
  at::Tensor Compute(at::Tensor x, const Examples& examples, const at::Tensor& turns) {
    x = x + attention_out_->forward(Attend(x, examples, turns));
    const std::vector<at::Tensor> halves =
        ApplyToRemade([this, x] { return mlp_norm_->forward(x); }, {&*gate_, &*up_});
    return x + ApplyToRemade(
                   [this, halves] { return Activate(spec_.activation, halves[0], halves[1]); },
                   {&*down_})[0];
  }

  at::Tensor Attend(const at::Tensor& x, const Examples& examples, const at::Tensor& turns) {
    const std::vector<at::Tensor> qkv = ApplyToRemade(
        [this, x] { return attention_norm_->forward(x); }, {&*query_, &*key_, &*value_});
    at::Tensor queries = SplitHeads(qkv[0], spec_.heads);
    at::Tensor keys = SplitHeads(qkv[1], spec_.kv_heads);
    const at::Tensor values = SplitHeads(qkv[2], spec_.kv_heads);
    if (spec_.qk_norm) {
      queries = query_norm_->forward(queries);
      keys = key_norm_->forward(keys);
    }
    return CausalAttention(
        fused::Rotate(queries, turns), fused::Rotate(keys, turns), values, examples,
        {1 / std::sqrt(spec_.head_dim), is_training() ? spec_.attention_dropout : 0, window_});
  }

  ModelSpec spec_;
  int64_t window_;
  bool recompute_;
  std::shared_ptr<Norm> attention_norm_, mlp_norm_, query_norm_, key_norm_;
  std::shared_ptr<LinearImpl> query_, key_, value_, attention_out_, gate_, up_, down_;
};

class Llama : public CausalLm {
 public:
  Llama(const ModelSpec& spec, const ModelOptions& options) : spec_(spec) {
    Module& body = AddScope(*this, "model");
    ends_ = TokenEnds(*this, body, "embed_tokens", spec, spec.pad_token);
    Module& list = AddScope(body, "layers");
    for (int64_t layer = 0; layer < spec.layers; ++layer) {
      blocks_.push_back(
          list.register_module(std::to_string(layer), MakeUnit<LlamaBlock>(spec, options, layer)));
    }
    norm_ = body.register_module("norm", std::make_shared<Norm>(spec));
  }

 private:
  at::Tensor Hidden(const at::Tensor& ids, const Examples& examples) override {
    at::Tensor x = ends_.Embed(ids);
    const at::Tensor turns = Turns(spec_, examples.Positions(x.device()));
    for (const auto& block : blocks_) x = block->forward(x, examples, turns);
    return norm_->forward(x);
  }

  ModelSpec spec_;
  std::vector<std::shared_ptr<Unit<LlamaBlock>>> blocks_;
  std::shared_ptr<Norm> norm_;
};

}  // namespace

std::shared_ptr<CausalLm> MakeLlama(const ModelSpec& spec, const ModelOptions& options) {
  return std::make_shared<Llama>(spec, options);
}

}  // namespace zerod
