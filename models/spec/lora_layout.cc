#include "models/spec/lora_layout.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/lora_targets.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

std::vector<ModelOutline::Linear> ListLinears(const ModelSpec& spec) {
  if (spec.outline) return spec.outline->linears;
  std::vector<ModelOutline::Linear> linears;
  const std::vector<BlockLayer> layers = ListBlockLayers(spec);
  for (int64_t block = 0; block < spec.layers; ++block) {
    for (const BlockLayer& layer : layers) {
      if (layer.is_norm()) continue;
      linears.push_back(
          {BlockName(spec, block) + "." + layer.name, layer.in, layer.out, UnitOfBlock(block)});
    }
  }
  return linears;
}

// As in PEFT, `ending` need not begin at a dot.
bool LiesInModule(std::string_view parameter, std::string_view ending) {
  return absl::StrContains(parameter, absl::StrCat(ending, "."));
}

}  // namespace

absl::StatusOr<std::vector<LoraLayer>> ListLoraLayers(const ModelSpec& spec,
                                                      const LoraConfig& lora) {
  std::vector<LoraLayer> layers;
  if (lora.rank == 0) return layers;
  std::vector<std::string> names;
  std::map<std::string, LoraLayer> possible;
  for (const auto& [name, in, out, unit] : ListLinears(spec)) {
    names.push_back(name);
    possible[name] = {name,
                      {.name = name + ".lora_A.weight", .shape = {lora.rank, in}, .unit = unit},
                      {.name = name + ".lora_B.weight", .shape = {out, lora.rank}, .unit = unit}};
  }
  const std::vector<std::string>& usual =
      spec.outline ? spec.outline->lora_targets : spec.family->lora_targets;
  ZEROD_ASSIGN_OR_RETURN(
      names, MatchLoraTargets(names, lora.target_modules.empty() ? usual : lora.target_modules));
  for (const std::string& name : names) {
    const auto holds_it = [&](const std::string& saved) { return LiesInModule(name + ".", saved); };
    if (std::ranges::none_of(lora.modules_to_save, holds_it)) layers.push_back(possible[name]);
  }
  if (!layers.empty()) return layers;
  return absl::InvalidArgumentError(
      "all of LoRA's targets are among its modules to save, so no layer is left to adapt");
}

absl::StatusOr<std::vector<ParameterSpec>> ListSavedParameters(const ModelSpec& spec,
                                                               const LoraConfig& lora) {
  std::vector<ParameterSpec> saved;
  if (lora.modules_to_save.empty()) return saved;
  std::set<std::string> unmatched(lora.modules_to_save.begin(), lora.modules_to_save.end());
  const std::string tied = spec.tied_head ? TokenTables(spec)[0] + ".weight" : "";
  for (const ParameterSpec& parameter : ListParameters(spec)) {
    bool is_saved = false;
    for (const std::string& module : lora.modules_to_save) {
      if (LiesInModule(parameter.name, module) ||
          (parameter.name == tied && HeadName(spec).ends_with(module))) {
        is_saved = true;
        unmatched.erase(module);
      }
    }
    if (is_saved) saved.push_back(parameter);
  }
  if (unmatched.empty()) return saved;
  return absl::InvalidArgumentError(absl::StrCat(
      "LoRA's module to save '", *unmatched.begin(), "' is not in the model, which has ",
      TokenTables(spec)[0], ", ", HeadName(spec), " and its blocks' modules"));
}

absl::StatusOr<std::vector<ParameterSpec>> ListAdapterParameters(const ModelSpec& spec,
                                                                 const LoraConfig& lora) {
  std::vector<ParameterSpec> all;
  if (lora.rank == 0) return all;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<LoraLayer> layers, ListLoraLayers(spec, lora));
  for (const LoraLayer& layer : layers) all.insert(all.end(), {layer.a, layer.b});
  ZEROD_ASSIGN_OR_RETURN(const std::vector<ParameterSpec> saved, ListSavedParameters(spec, lora));
  all.insert(all.end(), saved.begin(), saved.end());
  if (spec.trained_tokens.empty()) return all;
  const std::vector<ParameterSpec> parameters = ListParameters(spec);
  for (const std::string& table : TokenTables(spec)) {
    if (std::ranges::count(saved, table + ".weight", &ParameterSpec::name) > 0) continue;
    const auto found = std::ranges::find(parameters, table + ".weight", &ParameterSpec::name);
    if (found == parameters.end()) return absl::InvalidArgumentError(table + " has no weight");
    all.push_back({.name = table + kTokenRows,
                   .shape = {std::ssize(spec.trained_tokens), found->shape.back()},
                   .unit = found->unit});
  }
  return all;
}

absl::StatusOr<int64_t> CountAdapterParameters(const ModelSpec& spec, const LoraConfig& lora) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<ParameterSpec> all, ListAdapterParameters(spec, lora));
  int64_t count = 0;
  for (const ParameterSpec& parameter : all) count += parameter.numel();
  return count;
}

}  // namespace zerod
