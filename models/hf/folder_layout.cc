#include "models/hf/folder_layout.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/json_limits.h"
#include "core/status_macros.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxIndexValues = 2'000'000;

absl::StatusOr<std::vector<std::string>> ReadIndex(const fs::path& file) {
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  ZEROD_RETURN_IF_ERROR(RefuseGitLfsPointer(file, text));
  if (const absl::Status limits = CheckJsonLimits(text, kMaxIndexValues); !limits.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(file.string(), " ", limits.message()));
  }
  nlohmann::json index = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!index.is_object() || !index["weight_map"].is_object()) {
    return absl::InvalidArgumentError(
        absl::StrCat(file.string(), " is not a JSON object with a weight_map"));
  }
  std::set<std::string> names;
  for (const auto& [tensor, value] : index["weight_map"].items()) {
    const std::string name = value.is_string() ? value.get<std::string>() : "";
    if (!name.ends_with(".safetensors") || absl::StrContains(name, '/') ||
        absl::StrContains(name, '\0')) {
      return absl::InvalidArgumentError(absl::StrCat(
          file.string(), ": ", tensor, " must map to a .safetensors file in the same folder"));
    }
    names.insert(name);
  }
  return std::vector(names.begin(), names.end());
}

}  // namespace

bool IsOfModelFolder(const fs::path& name) {
  return !name.has_parent_path() || name.parent_path() == kChatTemplatesDir;
}

std::vector<std::string> ListModelFiles(const fs::path& dir) {
  std::vector<std::string> names(std::begin(kCompanionFiles), std::end(kCompanionFiles));
  names.emplace_back(kConfigFile);
  names.insert(names.end(), {"preprocessor_config.json", "processor_config.json"});
  const bool has_tokenizer = IsFile(dir / "tokenizer.json");
  const bool has_code =
      absl::StrContains(ReadFile(dir / kConfigFile, kMaxSettingsBytes).value_or(""), "auto_map");
  for (const fs::path name : FileSystem::Real().List(dir).value_or(std::vector<std::string>())) {
    const bool is_vocabulary = name == "vocab.txt" || name == "tekken.json" ||
                               name.extension() == ".tiktoken" ||
                               (name.extension() == ".model" && name != "tokenizer.model");
    if ((is_vocabulary && !has_tokenizer) || (has_code && name.extension() == ".py")) {
      names.push_back(name);
    }
  }
  if (const auto templates = FileSystem::Real().List(dir / kChatTemplatesDir); templates.ok()) {
    for (const std::string& name : *templates) {
      names.push_back(absl::StrCat(kChatTemplatesDir, "/", name));
    }
  }
  std::erase_if(names, [&](const std::string& name) { return !IsFile(dir / name); });
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<std::map<std::string, std::string>> ReadModelFiles(const fs::path& dir) {
  std::map<std::string, std::string> files;
  for (const std::string& name : ListModelFiles(dir)) {
    ZEROD_ASSIGN_OR_RETURN(files[name], ReadFile(dir / name));
  }
  return files;
}

bool HasTokenizer(const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [](std::string_view name) {
    return name == "tokenizer.json" || name == "tekken.json" || name.starts_with("vocab.") ||
           name.ends_with(".model") || name.ends_with(".tiktoken");
  });
}

absl::Status WriteModelFiles(const std::map<std::string, std::string>& files, const fs::path& dir) {
  for (const auto& [name, content] : files) {
    ZEROD_RETURN_IF_ERROR(WriteFileAtomically(dir / name, content));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ListWeightFiles(const fs::path& dir) {
  if (IsFile(dir / kWeightsFile)) return std::vector{std::string(kWeightsFile)};
  if (IsFile(dir / kWeightsIndexFile)) return ReadIndex(dir / kWeightsIndexFile);
  for (const char* pickle :
       {"pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth"}) {
    if (IsFile(dir / pickle)) {
      return absl::InvalidArgumentError(absl::StrCat(
          dir.string(), " has its weights only as a pickle (", pickle,
          "), which zerod does not load. Convert it to safetensors: load the model with "
          "transformers and call save_pretrained()"));
    }
  }
  ZEROD_RETURN_IF_ERROR(
      RefuseGguf(dir.native(), FileSystem::Real().List(dir).value_or(std::vector<std::string>())));
  return absl::InvalidArgumentError(
      absl::StrCat(dir.string(), " has no weights: neither ", kWeightsFile, " nor ",
                   kWeightsIndexFile, ". To start from random weights, pass --from-scratch"));
}

absl::Status RefuseGguf(std::string_view model, const std::vector<std::string>& files) {
  const auto is_gguf = [](const std::string& name) { return name.ends_with(".gguf"); };
  if (std::ranges::none_of(files, is_gguf)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(model,
                   " has its weights as GGUF, which zerod does not train. Give --model the "
                   "safetensors model that it was converted from"));
}

std::optional<HubSnapshot> HubSnapshot::At(const fs::path& dir) {
  const std::string repository = dir.parent_path().parent_path().filename();
  if (!repository.starts_with("models--") || dir.parent_path().filename() != "snapshots") {
    return std::nullopt;
  }
  return HubSnapshot{absl::StrReplaceAll(absl::StripPrefix(repository, "models--"), {{"--", "/"}}),
                     dir.filename()};
}

}  // namespace zerod
