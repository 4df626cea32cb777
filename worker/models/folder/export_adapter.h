// The two results of a LoRA job: a folder for PEFT, and the model with the adapter merged in.

#ifndef ZEROD_WORKER_MODELS_FOLDER_EXPORT_ADAPTER_H_
#define ZEROD_WORKER_MODELS_FOLDER_EXPORT_ADAPTER_H_

#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "core/config/config.h"
#include "core/model/lora_layout.h"
#include "core/model/model_spec.h"
#include "worker/models/folder/export_model.h"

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

#endif  // ZEROD_WORKER_MODELS_FOLDER_EXPORT_ADAPTER_H_
