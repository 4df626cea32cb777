#include "models/hf/export_adapter.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>

#include "core/status_macros.h"
#include "models/hf/folder_layout.h"
#include "storage/files.h"
#include "storage/safetensors.h"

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
      : in_out_(spec.family->transposed), adapter_(std::move(adapter)), base_(std::move(base)) {
    for (const LoraLayer& layer : adapter_.layers) by_weight_[layer.name + ".weight"] = layer;
  }

  absl::Status operator()(const std::string& name, int64_t offset, std::span<float> out) {
    ZEROD_RETURN_IF_ERROR(base_(name, offset, out));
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
  Adapter adapter_;
  WeightReader base_;
  std::map<std::string, LoraLayer> by_weight_;
  // The weight of the layer `loaded_` changes by a multiple of left_ × right_.
  std::string loaded_;
  std::vector<float> left_;
  std::vector<float> right_;
  std::vector<float> change_;
};

// Short names if they select exactly the adapter's layers, since servers know only those.
std::vector<std::string> TargetModules(const ModelSpec& spec, const Adapter& adapter) {
  std::vector<std::string> names;
  std::set<std::string> ends;
  for (const LoraLayer& layer : adapter.layers) {
    names.push_back(layer.name);
    ends.insert(layer.name.substr(layer.name.rfind('.') + 1));
  }
  const LoraConfig brief{.rank = 1, .target_modules = {ends.begin(), ends.end()}};
  const absl::StatusOr<std::vector<LoraLayer>> selected = ListLoraLayers(spec, brief);
  return selected.ok() && selected->size() == names.size() ? brief.target_modules : names;
}

std::string AdapterConfig(const ModelSpec& spec, const Adapter& adapter, const fs::path& base_dir) {
  const LoraConfig& lora = adapter.config;
  nlohmann::json config = {{"peft_type", "LORA"},
                           {"task_type", "CAUSAL_LM"},
                           {"base_model_name_or_path", base_dir.string()},
                           {"r", lora.rank},
                           {"lora_alpha", lora.alpha},
                           {"lora_dropout", lora.dropout},
                           {"target_modules", TargetModules(spec, adapter)},
                           {"fan_in_fan_out", spec.family->transposed},
                           {"bias", "none"},
                           {"inference_mode", true}};
  if (lora.alpha == std::floor(lora.alpha)) config["lora_alpha"] = static_cast<int64_t>(lora.alpha);
  if (base_dir.empty()) config["base_model_name_or_path"] = nullptr;
  // A model in the hub's cache goes by its id, which means something on other machines too.
  if (const std::optional<HubSnapshot> snapshot = HubSnapshot::At(base_dir)) {
    config["base_model_name_or_path"] = snapshot->id;
    config["revision"] = snapshot->commit;
  }
  return config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

absl::Status StreamFactors(const Adapter& adapter, File* copy) {
  for (const LoraLayer& layer : adapter.layers) {
    for (const ParameterSpec* factor : {&layer.a, &layer.b}) {
      ZEROD_ASSIGN_OR_RETURN(const std::vector<float> values, ReadWhole(adapter, *factor));
      if (copy != nullptr) ZEROD_RETURN_IF_ERROR(copy->Append(AsBytes(std::span(values))));
    }
  }
  return absl::OkStatus();
}

}  // namespace

WeightReader MergeAdapter(const ModelSpec& spec, Adapter adapter, WeightReader base) {
  return Merger(spec, std::move(adapter), std::move(base));
}

absl::Status ExportAdapter(const ModelSpec& spec, const Adapter& adapter, const fs::path& base_dir,
                           const fs::path& dir) {
  std::vector<StoredTensor> tensors;
  for (const LoraLayer& layer : adapter.layers) {
    for (const ParameterSpec* factor : {&layer.a, &layer.b}) {
      tensors.push_back({"base_model.model." + factor->name, "F32", factor->shape});
    }
  }
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(dir / kAdapterWeightsFile));
  ZEROD_ASSIGN_OR_RETURN(File file, File::Create(staged.path()));
  ZEROD_RETURN_IF_ERROR(file.Append(EncodeSafetensorsHeader(tensors)));
  ZEROD_RETURN_IF_ERROR(StreamFactors(adapter, &file));
  ZEROD_RETURN_IF_ERROR(file.Sync());
  ZEROD_RETURN_IF_ERROR(staged.Publish());
  staged.RemoveAbandoned();
  return WriteFileAtomically(dir / kAdapterConfigFile, AdapterConfig(spec, adapter, base_dir));
}

absl::Status ReadThroughAdapter(const Adapter& adapter) { return StreamFactors(adapter, nullptr); }

}  // namespace zerod
