#include "models/spec/lora_layout.h"

#include <map>

#include "absl/strings/strip.h"
#include "core/lora_targets.h"
#include "core/status_macros.h"

namespace zerod {

absl::StatusOr<std::vector<LoraLayer>> ListLoraLayers(const ModelSpec& spec,
                                                      const LoraConfig& lora) {
  std::vector<LoraLayer> layers;
  if (lora.rank == 0) return layers;
  const bool is_gpt2 = spec.family == ModelSpec::Family::kGpt2;
  std::vector<std::string> names;
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const ParameterSpec& parameter : ListParameters(spec)) {
    const bool in_block = parameter.name.starts_with(is_gpt2 ? "transformer.h." : "model.layers.");
    if (!in_block || parameter.shape.size() != 2) continue;
    shapes[names.emplace_back(absl::StripSuffix(parameter.name, ".weight"))] = parameter.shape;
  }
  const std::vector<std::string> defaults =
      is_gpt2 ? std::vector<std::string>{"c_attn"} : std::vector<std::string>{"q_proj", "v_proj"};
  ZEROD_ASSIGN_OR_RETURN(
      names, MatchLoraTargets(names, lora.target_modules.empty() ? defaults : lora.target_modules));
  for (const std::string& name : names) {
    const std::vector<int64_t>& shape = shapes[name];  // GPT-2's are [in, out].
    layers.push_back({name,
                      {name + ".lora_A.weight", {lora.rank, shape[is_gpt2 ? 0 : 1]}},
                      {name + ".lora_B.weight", {shape[is_gpt2 ? 1 : 0], lora.rank}}});
  }
  return layers;
}

absl::StatusOr<int64_t> CountAdapterParameters(const ModelSpec& spec, const LoraConfig& lora) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<LoraLayer> layers, ListLoraLayers(spec, lora));
  int64_t count = 0;
  for (const LoraLayer& layer : layers) count += layer.a.numel() + layer.b.numel();
  return count;
}

}  // namespace zerod
