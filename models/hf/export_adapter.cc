#include "models/hf/export_adapter.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/shard_layout.h"
#include "core/status_macros.h"
#include "models/hf/folder_layout.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<float>> ReadWhole(const Adapter& adapter, const ParameterSpec& factor) {
  std::vector<float> values(factor.numel());
  ZEROD_RETURN_IF_ERROR(adapter.read(factor.name, 0, values));
  return values;
}

std::vector<float> Transposed(const std::vector<float>& matrix, const std::vector<int64_t>& shape) {
  std::vector<float> result(matrix.size());
  for (int64_t i = 0; i < shape[0]; ++i) {
    for (int64_t j = 0; j < shape[1]; ++j) result[j * shape[0] + i] = matrix[i * shape[1] + j];
  }
  return result;
}

class Merger {
 public:
  Merger(const ModelSpec& spec, Adapter adapter, WeightReader base)
      : in_out_(spec.family->transposed),
        tokens_(spec.trained_tokens),
        adapter_(std::move(adapter)),
        base_(std::move(base)) {
    for (const LoraLayer& layer : adapter_.layers) by_weight_[layer.name + ".weight"] = layer;
    for (const ParameterSpec& parameter : adapter_.parameters) own_[parameter.name] = parameter;
  }

  absl::Status operator()(const std::string& name, int64_t offset, std::span<float> out) {
    if (own_.contains(name)) return adapter_.read(name, offset, out);
    ZEROD_RETURN_IF_ERROR(base_(name, offset, out));
    const auto rows = own_.find(absl::StrCat(absl::StripSuffix(name, ".weight"), kTokenRows));
    if (rows != own_.end())
      return ReplaceRows(rows->second, {offset, offset + std::ssize(out)}, out);
    const auto found = by_weight_.find(name);
    if (found == by_weight_.end()) return absl::OkStatus();
    if (loaded_ != found->second.name) ZEROD_RETURN_IF_ERROR(Load(found->second));
    const int64_t columns = std::ssize(right_) / adapter_.config.rank;
    while (!out.empty()) {
      const int64_t count = std::min<int64_t>(std::ssize(out), columns - offset % columns);
      AddToRow(offset / columns, offset % columns, out.first(count));
      out = out.subspan(count);
      offset += count;
    }
    return absl::OkStatus();
  }

 private:
  absl::Status ReplaceRows(const ParameterSpec& rows, Range wanted, std::span<float> out) const {
    const int64_t width = rows.shape[1];
    int64_t row = 0;
    for (const int64_t token : tokens_) {
      const Range part = Range{token * width, (token + 1) * width}.Within(wanted);
      const int64_t from = part.begin + (row++ - token) * width;
      if (part.empty()) continue;
      ZEROD_RETURN_IF_ERROR(
          adapter_.read(rows.name, from, out.subspan(part.begin - wanted.begin, part.size())));
    }
    return absl::OkStatus();
  }

  absl::Status Load(const LoraLayer& layer) {
    ZEROD_ASSIGN_OR_RETURN(std::vector<float> a, ReadWhole(adapter_, layer.a));
    ZEROD_ASSIGN_OR_RETURN(std::vector<float> b, ReadWhole(adapter_, layer.b));
    if (in_out_) {
      left_ = Transposed(a, layer.a.shape);
      right_ = Transposed(b, layer.b.shape);
    } else {
      left_ = std::move(b);
      right_ = std::move(a);
    }
    loaded_ = layer.name;
    return absl::OkStatus();
  }

  // Each element is summed in one order, so the result has the same bits on any machine.
  void AddToRow(int64_t row, int64_t first_column, std::span<float> out) {
    const int64_t rank = adapter_.config.rank;
    const int64_t columns = std::ssize(right_) / rank;
    change_.assign(out.size(), 0);
    for (int64_t k = 0; k < rank; ++k) {
      const float factor = left_[row * rank + k];
      const float* terms = &right_[k * columns + first_column];
      for (size_t j = 0; j < out.size(); ++j) change_[j] += factor * terms[j];
    }
    const auto scale = static_cast<float>(adapter_.config.alpha / static_cast<double>(rank));
    for (size_t j = 0; j < out.size(); ++j) out[j] += scale * change_[j];
  }

  bool in_out_;
  std::set<int32_t> tokens_;
  Adapter adapter_;
  WeightReader base_;
  std::map<std::string, LoraLayer> by_weight_;
  std::map<std::string, ParameterSpec> own_;
  // The weight of the layer `loaded_` changes by a multiple of left_ × right_.
  std::string loaded_;
  std::vector<float> left_;
  std::vector<float> right_;
  std::vector<float> change_;
};

// A tied table that is trained in full, or else null. PEFT has a copy of it for the output layer.
const ParameterSpec* SavedTiedTable(const ModelSpec& spec, const Adapter& adapter) {
  const auto found =
      std::ranges::find(adapter.parameters, TokenTables(spec)[0] + ".weight", &ParameterSpec::name);
  return spec.tied_head && found != adapter.parameters.end() ? &*found : nullptr;
}

std::string Dump(nlohmann::json config, const fs::path& base_dir) {
  config["base_model_name_or_path"] =
      base_dir.empty() ? nlohmann::json() : nlohmann::json(base_dir);
  config.erase("revision");
  // A model in the hub's cache goes by its id, which means something on other machines too.
  if (const std::optional<HubSnapshot> snapshot = HubSnapshot::At(base_dir)) {
    config["base_model_name_or_path"] = snapshot->id;
    config["revision"] = snapshot->commit;
  }
  return config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace

absl::StatusOr<Adapter> Adapter::Of(const ModelSpec& spec, const LoraConfig& config,
                                    WeightReader read) {
  Adapter adapter{.config = config, .read = std::move(read)};
  ZEROD_ASSIGN_OR_RETURN(adapter.layers, ListLoraLayers(spec, config));
  ZEROD_ASSIGN_OR_RETURN(adapter.parameters, ListAdapterParameters(spec, config));
  return adapter;
}

WeightReader MergeAdapter(const ModelSpec& spec, Adapter adapter, WeightReader base) {
  return Merger(spec, std::move(adapter), std::move(base));
}

std::vector<std::string> BriefTargets(const ModelSpec& spec,
                                      const std::vector<std::string>& layers) {
  std::set<std::string> ends;
  for (const std::string& layer : layers) ends.insert(layer.substr(layer.rfind('.') + 1));
  const LoraConfig brief{.rank = 1, .target_modules = {ends.begin(), ends.end()}};
  const absl::StatusOr<std::vector<LoraLayer>> selected = ListLoraLayers(spec, brief);
  return selected.ok() && selected->size() == layers.size() ? brief.target_modules : layers;
}

std::string PeftConfig(const ModelSpec& spec, const Adapter& adapter, const fs::path& base_dir) {
  const LoraConfig& lora = adapter.config;
  std::vector<std::string> layers;
  layers.reserve(adapter.layers.size());
  for (const LoraLayer& layer : adapter.layers) layers.push_back(layer.name);
  nlohmann::json config = {{"peft_type", "LORA"},
                           {"task_type", "CAUSAL_LM"},
                           {"r", lora.rank},
                           {"lora_alpha", lora.alpha},
                           {"lora_dropout", lora.dropout},
                           {"target_modules", BriefTargets(spec, layers)},
                           {"fan_in_fan_out", !spec.outline && spec.family->transposed},
                           {"bias", "none"},
                           {"inference_mode", true}};
  if (lora.alpha == std::floor(lora.alpha)) config["lora_alpha"] = static_cast<int64_t>(lora.alpha);
  std::set<std::string> saved;
  nlohmann::json tokens;
  for (const ParameterSpec& parameter : adapter.parameters) {
    std::string_view name = parameter.name;
    if (absl::ConsumeSuffix(&name, kTokenRows)) {
      // For a plain list, PEFT ties the output layer's rows to the embedding's.
      (spec.tied_head ? tokens : tokens[name]) = spec.trained_tokens;
    } else if (!absl::StrContains(name, ".lora_")) {
      saved.emplace(name.substr(0, name.rfind('.')));
    }
  }
  if (SavedTiedTable(spec, adapter) != nullptr) {
    saved.insert(HeadName(spec));
    config["ensure_weight_tying"] = true;
  }
  if (!saved.empty()) config["modules_to_save"] = saved;
  if (!tokens.is_null()) config["trainable_token_indices"] = tokens;
  return Dump(std::move(config), base_dir);
}

std::string WithBase(std::string_view peft_config, const fs::path& base_dir) {
  return Dump(nlohmann::json::parse(peft_config, nullptr, /*allow_exceptions=*/true,
                                    /*ignore_comments=*/true),
              base_dir);
}

absl::StatusOr<std::string> ExportAdapter(const ModelSpec& spec, const Adapter& adapter,
                                          const fs::path& base_dir,
                                          const std::map<std::string, std::string>& files,
                                          const fs::path& dir) {
  std::vector<ParameterSpec> tensors;
  std::map<std::string, std::string> sources;
  const auto add = [&](const std::string& name, const ParameterSpec& source) {
    tensors.push_back({absl::StrCat(kPeftPrefix, name), source.shape});
    sources[tensors.back().name] = source.name;
  };
  for (const ParameterSpec& parameter : adapter.parameters) add(parameter.name, parameter);
  if (const ParameterSpec* tied = SavedTiedTable(spec, adapter))
    add(HeadName(spec) + ".weight", *tied);
  const WeightReader read = [&](const std::string& name, int64_t offset, std::span<float> out) {
    return adapter.read(sources.at(name), offset, out);
  };
  if (dir.empty()) return HashTensors(tensors, read);
  ZEROD_ASSIGN_OR_RETURN(std::string hash,
                         ExportTensorFile(tensors, read, dir / kAdapterWeightsFile));
  ZEROD_RETURN_IF_ERROR(CompleteAdapter(PeftConfig(spec, adapter, base_dir), files, dir));
  return hash;
}

absl::Status CompleteAdapter(std::string_view peft_config,
                             const std::map<std::string, std::string>& files, const fs::path& dir) {
  // With a config.json, transformers would look for the base's weights here.
  ZEROD_RETURN_IF_ERROR(WriteModelFiles(WithoutConfig(files), dir));
  return WriteFileAtomically(dir / kAdapterConfigFile, peft_config);
}

}  // namespace zerod
