// The two results of a LoRA job: a folder for PEFT, and the model with the adapter merged in.

#ifndef ZEROD_MODELS_HF_EXPORT_ADAPTER_H_
#define ZEROD_MODELS_HF_EXPORT_ADAPTER_H_

#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "core/config/config.h"
#include "models/hf/export_model.h"
#include "models/spec/lora_layout.h"
#include "models/spec/model_spec.h"

namespace zerod {

struct Adapter {
  LoraConfig config;
  std::vector<LoraLayer> layers;
  WeightReader read;
};

// Reads `base` with the adapter added, in fp32. It holds one layer's factors at a time.
WeightReader MergeAdapter(const ModelSpec& spec, Adapter adapter, WeightReader base);

// Writes PEFT's two files into `dir`, in fp32, each whole or not at all. `base_dir` is the folder
// of the model that was adapted, or empty if no folder has its weights.
absl::Status ExportAdapter(const ModelSpec& spec, const Adapter& adapter,
                           const std::filesystem::path& base_dir, const std::filesystem::path& dir);
// Makes exactly the calls of `adapter.read` that ExportAdapter() does.
absl::Status ReadThroughAdapter(const Adapter& adapter);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_EXPORT_ADAPTER_H_
