// The built-in models' parameters, in the order of transformers' named_parameters().

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "models/spec/model_spec.h"

namespace zerod {
namespace {

BlockLayer Shaped(const ModelSpec& spec, const Family::Layer& layer) {
  using enum LayerRole;
  const int64_t width = spec.heads * spec.head_dim;
  const int64_t kv_width = spec.kv_heads * spec.head_dim;
  const auto& [role, name] = layer;
  switch (role) {
    case kAttentionNorm:
    case kAttentionOutNorm:
    case kMlpNorm:
    case kMlpOutNorm:
      return {role, name, 0, spec.hidden, spec.family->layer_norm};
    case kQueryNorm:
    case kKeyNorm:
      return {role, name, 0, spec.head_dim, spec.family->layer_norm};
    case kQkv:
      return {role, name, spec.hidden, width + 2 * kv_width, spec.qkv_bias};
    case kQuery:
      return {role, name, spec.hidden, width, spec.qkv_bias};
    case kKey:
    case kValue:
      return {role, name, spec.hidden, kv_width, spec.qkv_bias};
    case kAttentionOut:
      return {role, name, width, spec.hidden, spec.attention_out_bias};
    case kGate:
    case kUp:
      return {role, name, spec.hidden, spec.intermediate, spec.mlp_bias};
    case kDown:
      break;
  }
  return {role, name, spec.intermediate, spec.hidden, spec.mlp_bias};
}

void AddParameters(const ModelSpec& spec, const std::string& scope, const BlockLayer& layer,
                   int unit, std::vector<ParameterSpec>& list) {
  const std::string name = scope + "." + layer.name;
  if (layer.is_norm()) {
    list.push_back({name + ".weight", {layer.out}, 1 - spec.family->norm_offset, 0, unit});
  } else {
    // Each block adds to the residual stream twice.
    const bool is_scaled = spec.family->scaled_init && (layer.role == LayerRole::kAttentionOut ||
                                                        layer.role == LayerRole::kDown);
    list.push_back({name + ".weight",
                    spec.family->transposed ? std::vector{layer.in, layer.out}
                                            : std::vector{layer.out, layer.in},
                    0, is_scaled ? spec.init_std / std::sqrt(2 * spec.layers) : spec.init_std,
                    unit});
  }
  if (layer.bias) list.push_back({name + ".bias", {layer.out}, 0, 0, unit});
}

}  // namespace

std::vector<BlockLayer> ListBlockLayers(const ModelSpec& spec) {
  std::vector<BlockLayer> layers;
  for (const Family::Layer& layer : spec.family->block) {
    const bool is_head_norm =
        layer.role == LayerRole::kQueryNorm || layer.role == LayerRole::kKeyNorm;
    if (spec.qk_norm || !is_head_norm) layers.push_back(Shaped(spec, layer));
  }
  return layers;
}

std::string BlockName(const ModelSpec& spec, int64_t block) {
  return absl::StrCat(spec.family->body, ".", spec.family->blocks, ".", block);
}

std::vector<ParameterSpec> ListParameters(const ModelSpec& spec) {
  if (spec.outline) {
    std::vector<ParameterSpec> list = spec.outline->parameters;
    for (const std::string& table : TokenTables(spec)) {
      const auto found = std::ranges::find(list, table + ".weight", &ParameterSpec::name);
      if (found != list.end()) found->shape.at(0) = spec.vocab;  // Tokens may have been added.
    }
    return list;
  }
  const Family& family = *spec.family;
  std::vector<ParameterSpec> list;
  const auto add_table = [&](const std::string& name, int64_t rows, int unit) {
    list.push_back({name + ".weight", {rows, spec.hidden}, 0, spec.init_std, unit});
  };
  const int after_blocks = UnitOfBlock(spec.layers);
  add_table(family.body + "." + family.embedding, spec.vocab,
            spec.tied_head ? kRootUnit : after_blocks);
  if (!family.positions.empty()) {
    add_table(family.body + "." + family.positions, spec.max_positions, kRootUnit);
  }
  const std::vector<BlockLayer> layers = ListBlockLayers(spec);
  for (int64_t block = 0; block < spec.layers; ++block) {
    const std::string name = BlockName(spec, block);
    for (const BlockLayer& layer : layers)
      AddParameters(spec, name, layer, UnitOfBlock(block), list);
  }
  AddParameters(spec, family.body,
                {.name = family.final_norm, .out = spec.hidden, .bias = family.layer_norm},
                kRootUnit, list);
  if (!spec.tied_head) add_table(HeadName(spec), spec.vocab, after_blocks + 1);
  return list;
}

std::vector<std::string> TokenTables(const ModelSpec& spec) {
  std::vector<std::string> names = {
      spec.outline ? spec.outline->embedding : spec.family->body + "." + spec.family->embedding};
  if (!spec.tied_head) names.push_back(HeadName(spec));
  return names;
}

std::string HeadName(const ModelSpec& spec) {
  return spec.outline ? spec.outline->head : "lm_head";
}

int64_t CountParameters(const ModelSpec& spec) {
  int64_t count = 0;
  for (const ParameterSpec& parameter : ListParameters(spec)) count += parameter.numel();
  return count;
}

}  // namespace zerod
