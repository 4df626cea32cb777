// The built-in models' parameters, in the order of transformers' named_parameters().

#include <cmath>

#include "models/spec/model_spec.h"

namespace zerod {
namespace {

using Parameters = std::vector<ParameterSpec>;

void AddGpt2(const ModelSpec& spec, Parameters& list) {
  const auto add_norm = [&](const std::string& name) {
    list.push_back({.name = name + ".weight", .shape = {spec.hidden}, .init_mean = 1});
    list.push_back({.name = name + ".bias", .shape = {spec.hidden}});
  };
  const auto add_conv1d = [&](const std::string& name, int64_t in, int64_t out, double deviation) {
    list.push_back({.name = name + ".weight", .shape = {in, out}, .init_std = deviation});
    list.push_back({.name = name + ".bias", .shape = {out}});
  };
  // Each block adds to the residual stream twice.
  const double residual_std = spec.init_std / std::sqrt(2 * spec.layers);
  list.push_back({"transformer.wte.weight", {spec.vocab, spec.hidden}, 0, spec.init_std});
  list.push_back({"transformer.wpe.weight", {spec.max_positions, spec.hidden}, 0, spec.init_std});
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    const std::string block = "transformer.h." + std::to_string(layer);
    add_norm(block + ".ln_1");
    add_conv1d(block + ".attn.c_attn", spec.hidden, 3 * spec.hidden, spec.init_std);
    add_conv1d(block + ".attn.c_proj", spec.hidden, spec.hidden, residual_std);
    add_norm(block + ".ln_2");
    add_conv1d(block + ".mlp.c_fc", spec.hidden, spec.intermediate, spec.init_std);
    add_conv1d(block + ".mlp.c_proj", spec.intermediate, spec.hidden, residual_std);
  }
  add_norm("transformer.ln_f");
}

void AddLlama(const ModelSpec& spec, Parameters& list) {
  const auto add_norm = [&](const std::string& name, int64_t width) {
    list.push_back({.name = name + ".weight", .shape = {width}, .init_mean = 1});
  };
  const auto add_linear = [&](const std::string& name, int64_t in, int64_t out, bool bias) {
    list.push_back({.name = name + ".weight", .shape = {out, in}, .init_std = spec.init_std});
    if (bias) list.push_back({.name = name + ".bias", .shape = {out}});
  };
  const int64_t query_width = spec.heads * spec.head_dim;
  const int64_t key_width = spec.kv_heads * spec.head_dim;
  list.push_back({"model.embed_tokens.weight", {spec.vocab, spec.hidden}, 0, spec.init_std});
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    const std::string block = "model.layers." + std::to_string(layer);
    add_linear(block + ".self_attn.q_proj", spec.hidden, query_width, spec.qkv_bias);
    add_linear(block + ".self_attn.k_proj", spec.hidden, key_width, spec.qkv_bias);
    add_linear(block + ".self_attn.v_proj", spec.hidden, key_width, spec.qkv_bias);
    add_linear(block + ".self_attn.o_proj", query_width, spec.hidden, spec.attention_out_bias);
    if (spec.qk_norm) {
      add_norm(block + ".self_attn.q_norm", spec.head_dim);
      add_norm(block + ".self_attn.k_norm", spec.head_dim);
    }
    add_linear(block + ".mlp.gate_proj", spec.hidden, spec.intermediate, spec.mlp_bias);
    add_linear(block + ".mlp.up_proj", spec.hidden, spec.intermediate, spec.mlp_bias);
    add_linear(block + ".mlp.down_proj", spec.intermediate, spec.hidden, spec.mlp_bias);
    add_norm(block + ".input_layernorm", spec.hidden);
    add_norm(block + ".post_attention_layernorm", spec.hidden);
  }
  add_norm("model.norm", spec.hidden);
}

}  // namespace

std::vector<ParameterSpec> ListParameters(const ModelSpec& spec) {
  Parameters list;
  if (spec.family == ModelSpec::Family::kGpt2) {
    AddGpt2(spec, list);
  } else {
    AddLlama(spec, list);
  }
  if (!spec.tied_head) {
    list.push_back({"lm_head.weight", {spec.vocab, spec.hidden}, 0, spec.init_std});
  }
  return list;
}

int64_t CountParameters(const ModelSpec& spec) {
  int64_t count = 0;
  for (const ParameterSpec& parameter : ListParameters(spec)) count += parameter.numel();
  return count;
}

}  // namespace zerod
