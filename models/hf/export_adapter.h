// The two results of a LoRA job: a folder for PEFT, and the model with the adapter merged in.

#ifndef ZEROD_MODELS_HF_EXPORT_ADAPTER_H_
#define ZEROD_MODELS_HF_EXPORT_ADAPTER_H_

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "models/hf/export_model.h"
#include "models/spec/lora_layout.h"
#include "models/spec/model_spec.h"

namespace zerod {

// Before each name in an adapter's file.
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

struct Adapter {
  // `read` has the `parameters`. Those are empty at rank 0.
  static absl::StatusOr<Adapter> Of(const ModelSpec& spec, const LoraConfig& config,
                                    WeightReader read = nullptr);

  LoraConfig config;
  std::vector<LoraLayer> layers;
  std::vector<ParameterSpec> parameters;  // ListAdapterParameters().
  WeightReader read;
};

// Reads `base` with the adapter applied, in fp32. It holds one layer's factors at a time.
WeightReader MergeAdapter(const ModelSpec& spec, Adapter adapter, WeightReader base);

// The last parts of the names of `layers` if they select exactly those, since servers know only
// such targets. Otherwise `layers`.
std::vector<std::string> BriefTargets(const ModelSpec& spec,
                                      const std::vector<std::string>& layers);

// The text of adapter_config.json. `base_dir` is the folder of the model that was adapted, or empty
// if no folder has its weights.
std::string PeftConfig(const ModelSpec& spec, const Adapter& adapter,
                       const std::filesystem::path& base_dir);
// Another adapter's, with that base.
std::string WithBase(std::string_view peft_config, const std::filesystem::path& base_dir);

// Writes PEFT's two files into `dir`, in fp32, and the tokenizer and the template among a model's
// small `files`. Each is whole or not there. With an empty `dir`, it only makes the same calls of
// `adapter.read`. Returns the hash of the adapter's weights.
absl::StatusOr<std::string> ExportAdapter(const ModelSpec& spec, const Adapter& adapter,
                                          const std::filesystem::path& base_dir,
                                          const std::map<std::string, std::string>& files,
                                          const std::filesystem::path& dir);
// All of that but the weights.
absl::Status CompleteAdapter(std::string_view peft_config,
                             const std::map<std::string, std::string>& files,
                             const std::filesystem::path& dir);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_EXPORT_ADAPTER_H_
