#include "models/spec/lora_layout.h"

#include <map>

#include "core/lora_targets.h"
#include "core/status_macros.h"

namespace zerod {

absl::StatusOr<std::vector<LoraLayer>> ListLoraLayers(const ModelSpec& spec,
                                                      const LoraConfig& lora) {
  std::vector<LoraLayer> layers;
  if (lora.rank == 0) return layers;
  std::vector<std::string> names;
  std::map<std::string, LoraLayer> possible;
  const std::vector<BlockLayer> block_layers = ListBlockLayers(spec);
  for (int64_t block = 0; block < spec.layers; ++block) {
    const int unit = UnitOfBlock(block);
    for (const BlockLayer& layer : block_layers) {
      if (layer.is_norm()) continue;
      const std::string& name = names.emplace_back(BlockName(spec, block) + "." + layer.name);
      possible[name] = {
          name,
          {.name = name + ".lora_A.weight", .shape = {lora.rank, layer.in}, .unit = unit},
          {.name = name + ".lora_B.weight", .shape = {layer.out, lora.rank}, .unit = unit}};
    }
  }
  ZEROD_ASSIGN_OR_RETURN(
      names, MatchLoraTargets(names, lora.target_modules.empty() ? spec.family->lora_targets
                                                                 : lora.target_modules));
  for (const std::string& name : names) layers.push_back(std::move(possible[name]));
  return layers;
}

absl::StatusOr<int64_t> CountAdapterParameters(const ModelSpec& spec, const LoraConfig& lora) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<LoraLayer> layers, ListLoraLayers(spec, lora));
  int64_t count = 0;
  for (const LoraLayer& layer : layers) count += layer.a.numel() + layer.b.numel();
  return count;
}

}  // namespace zerod
