#include "tests/worker/rank/plain_model.h"

#include <ATen/ATen.h>

#include <cmath>
#include <numbers>

#include "engine/check.h"
#include "models/hf/model_folder.h"

namespace zerod {
namespace {

// [tokens, heads * width] to [heads, tokens, width].
at::Tensor Heads(const at::Tensor& x, const ModelSpec& spec) {
  return x.reshape({x.size(0), -1, spec.head_dim}).transpose(0, 1);
}

at::Tensor Attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                     int64_t window = 0) {
  const int64_t tokens = q.size(1);
  const int64_t repeats = q.size(0) / k.size(0);
  const at::Tensor scores =
      q.matmul(k.repeat_interleave(repeats, 0).transpose(1, 2)) / std::sqrt(q.size(2));
  const at::Tensor age = at::arange(tokens).unsqueeze(1) - at::arange(tokens);
  return scores.masked_fill((age < 0) | (age >= (window > 0 ? window : tokens)), -INFINITY)
      .softmax(-1)
      .matmul(v.repeat_interleave(repeats, 0))
      .transpose(0, 1)
      .reshape({tokens, -1});
}

at::Tensor Gpt2(const ModelSpec& spec, const NamedWeights& w, const at::Tensor& ids) {
  const auto norm = [&](const at::Tensor& x, const std::string& name) {
    const at::Tensor centred = x - x.mean(-1, true);
    return centred / (centred.square().mean(-1, true) + spec.norm_eps).sqrt() *
               w.at(name + ".weight") +
           w.at(name + ".bias");
  };
  const auto affine = [&](const at::Tensor& x, const std::string& name) {
    return x.matmul(w.at(name + ".weight")) + w.at(name + ".bias");
  };
  const at::Tensor& embedding = w.at("transformer.wte.weight");
  at::Tensor x =
      embedding.index_select(0, ids) + w.at("transformer.wpe.weight").narrow(0, 0, ids.size(0));
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    const std::string h = "transformer.h." + std::to_string(layer);
    const auto qkv = affine(norm(x, h + ".ln_1"), h + ".attn.c_attn").chunk(3, -1);
    x = x + affine(Attention(Heads(qkv[0], spec), Heads(qkv[1], spec), Heads(qkv[2], spec)),
                   h + ".attn.c_proj");
    const at::Tensor u = affine(norm(x, h + ".ln_2"), h + ".mlp.c_fc");
    const at::Tensor gelu =
        u / 2 * (1 + (std::sqrt(2 / std::numbers::pi) * (u + 0.044715 * u.pow(3))).tanh());
    x = x + affine(gelu, h + ".mlp.c_proj");
  }
  return norm(x, "transformer.ln_f")
      .matmul((spec.tied_head ? embedding : w.at("lm_head.weight")).t());
}

at::Tensor Llama(const ModelSpec& spec, const NamedWeights& w, const at::Tensor& ids) {
  const auto norm = [&](const at::Tensor& x, const std::string& name) {
    return x / (x.square().mean(-1, true) + spec.norm_eps).sqrt() * w.at(name + ".weight");
  };
  const auto project = [&](const at::Tensor& x, const std::string& name) {
    const at::Tensor product = x.matmul(w.at(name + ".weight").t());
    return w.contains(name + ".bias") ? product + w.at(name + ".bias") : product;
  };
  const at::Tensor angles =
      at::arange(ids.size(0), at::kFloat).unsqueeze(1) *
      (at::arange(spec.head_dim / 2, at::kFloat) * (-2 * std::log(spec.rope_theta) / spec.head_dim))
          .exp() *
      at::tensor(spec.rope_scales).to(at::kFloat);
  const auto rotated = [&](const at::Tensor& x, const std::string& role) {
    const at::Tensor heads = Heads(project(x, role + "_proj"), spec);
    const auto halves = (spec.qk_norm ? norm(heads, role + "_norm") : heads).chunk(2, -1);
    return spec.rope_gain * at::cat({halves[0] * angles.cos() - halves[1] * angles.sin(),
                                     halves[1] * angles.cos() + halves[0] * angles.sin()},
                                    -1);
  };
  const at::Tensor& embedding = w.at("model.embed_tokens.weight");
  at::Tensor x = embedding.index_select(0, ids);
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    const std::string h = "model.layers." + std::to_string(layer);
    at::Tensor n = norm(x, h + ".input_layernorm");
    x = x +
        project(Attention(rotated(n, h + ".self_attn.q"), rotated(n, h + ".self_attn.k"),
                          Heads(project(n, h + ".self_attn.v_proj"), spec), spec.windows[layer]),
                h + ".self_attn.o_proj");
    n = norm(x, h + ".post_attention_layernorm");
    const at::Tensor gate = project(n, h + ".mlp.gate_proj");
    x = x + project(gate * gate.sigmoid() * project(n, h + ".mlp.up_proj"), h + ".mlp.down_proj");
  }
  return norm(x, "model.norm").matmul((spec.tied_head ? embedding : w.at("lm_head.weight")).t());
}

}  // namespace

NamedWeights ReadWeights(const std::filesystem::path& model_dir) {
  const ModelSpec spec = ValueOrThrow(ReadModelSpec(model_dir));
  const ModelWeights stored = ValueOrThrow(ModelWeights::Open(model_dir, spec));
  NamedWeights weights;
  for (const ParameterSpec& parameter : ListParameters(spec)) {
    const at::Tensor weight = at::empty(parameter.shape);
    ThrowIfError(stored.Read(parameter.name, 0,
                             {weight.data_ptr<float>(), static_cast<size_t>(weight.numel())}));
    weights[parameter.name] = weight.requires_grad_();
  }
  return weights;
}

at::Tensor PlainLogits(const ModelSpec& spec, const NamedWeights& weights, const at::Tensor& ids) {
  return (spec.architecture == "GPT2LMHeadModel" ? Gpt2 : Llama)(spec, weights, ids);
}

}  // namespace zerod
