// Which files make up a Hugging Face model folder.

#ifndef ZEROD_MODELS_HF_FOLDER_LAYOUT_H_
#define ZEROD_MODELS_HF_FOLDER_LAYOUT_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

inline constexpr std::string_view kConfigFile = "config.json";
inline constexpr std::string_view kWeightsFile = "model.safetensors";
inline constexpr std::string_view kWeightsIndexFile = "model.safetensors.index.json";

// PEFT's files, and the folder that zerod puts them in.
inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
inline constexpr std::string_view kAdapterWeightsFile = "adapter_model.safetensors";
inline constexpr std::string_view kAdapterDir = "adapter";

// Optional files that travel with a model unchanged.
inline constexpr std::string_view kCompanionFiles[] = {"added_tokens.json",
                                                       "chat_template.jinja",
                                                       "chat_template.json",
                                                       "generation_config.json",
                                                       "merges.txt",
                                                       "special_tokens_map.json",
                                                       "tokenizer.json",
                                                       "tokenizer.model",
                                                       "tokenizer_config.json",
                                                       "vocab.json"};
inline constexpr std::string_view kChatTemplatesDir = "additional_chat_templates";

// Those of the config and the files above that `dir` has, relative to it, and those that only
// transformers reads: other tokenizers' files, processors' settings, and the model's own code.
std::vector<std::string> ListModelFiles(const std::filesystem::path& dir);

// Whether there is a vocabulary, of any kind, among those `names`.
bool HasTokenizer(const std::vector<std::string>& names);

// The content of each of ListModelFiles(), by name.
absl::StatusOr<std::map<std::string, std::string>> ReadModelFiles(const std::filesystem::path& dir);

absl::Status WriteModelFiles(const std::map<std::string, std::string>& files,
                             const std::filesystem::path& dir);
inline std::map<std::string, std::string> WithoutConfig(std::map<std::string, std::string> files) {
  files.erase(std::string(kConfigFile));
  return files;
}

// The names of the files that hold the weights: the single file or, failing that, those in the
// index, which need not exist. A folder with neither is InvalidArgument.
absl::StatusOr<std::vector<std::string>> ListWeightFiles(const std::filesystem::path& dir);

// InvalidArgument if there is a GGUF file among the `files` of a `model` with no other weights.
absl::Status RefuseGguf(std::string_view model, const std::vector<std::string>& files);

// What a folder in huggingface_hub's cache is, going by its path.
struct HubSnapshot {
  static std::optional<HubSnapshot> At(const std::filesystem::path& dir);

  std::string id;
  std::string commit;
};

// Whether a file of that relative name may be a part of the model, unlike a run's checkpoints.
bool IsOfModelFolder(const std::filesystem::path& name);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_FOLDER_LAYOUT_H_
