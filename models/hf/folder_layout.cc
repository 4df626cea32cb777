#include "models/hf/folder_layout.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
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

std::vector<std::string> ListModelFiles(const fs::path& dir) {
  std::vector<std::string> names(std::begin(kCompanionFiles), std::end(kCompanionFiles));
  names.emplace_back(kConfigFile);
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
  return absl::InvalidArgumentError(
      absl::StrCat(dir.string(), " has no weights: neither ", kWeightsFile, " nor ",
                   kWeightsIndexFile, ". To start from random weights, pass --from-scratch"));
}

}  // namespace zerod
