#include "models/hf/job_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>

#include "core/json_limits.h"
#include "models/hf/folder_layout.h"
#include "models/spec/model_spec.h"

namespace zerod {
namespace {

// Empty if `text` is none.
nlohmann::json SettingsObject(std::string_view text) {
  nlohmann::json json;
  if (CheckJsonLimits(text, kMaxSettingsBytes).ok()) {
    json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false,
                                 /*ignore_comments=*/true);
  }
  return json.is_object() ? json : nlohmann::json::object();
}

// Makes generation stop where the trained answers did, too.
void AddEndTokens(const BuiltInSpec& job, std::map<std::string, std::string>& files) {
  constexpr char kFile[] = "generation_config.json";
  constexpr char kEos[] = "eos_token_id";
  nlohmann::json generation = nlohmann::json::object();
  if (files.contains(kFile)) {
    generation = SettingsObject(files[kFile]);
  } else {  // transformers would have taken the tokens from config.json.
    const nlohmann::json config = SettingsObject(job.model_config);
    for (const char* key : {"bos_token_id", kEos, "pad_token_id"}) {
      if (config.contains(key)) generation[key] = config[key];
    }
    const absl::StatusOr<ModelSpec> spec = ParseModelSpec(job.model_config);
    if (!config.contains(kEos) && spec.ok() && spec->eos_token) generation[kEos] = *spec->eos_token;
  }
  nlohmann::json& ends = generation[kEos];
  if (!ends.is_array())
    ends = ends.is_null() ? nlohmann::json::array() : nlohmann::json::array({ends});
  const size_t known = ends.size();
  for (const int32_t token : job.end_tokens) {
    if (std::find(ends.begin(), ends.end(), token) == ends.end()) ends.push_back(token);
  }
  if (ends.size() == known) return;
  files[kFile] = generation.dump(2) + "\n";
}

}  // namespace

std::map<std::string, std::string> WithJobsChatSettings(std::map<std::string, std::string> files,
                                                        const BuiltInSpec& job) {
  if (!job.end_tokens.empty()) AddEndTokens(job, files);
  if (!job.chat_template) return files;
  // One in tokenizer_config.json may stay, since transformers prefers the file.
  std::erase_if(files, [](const auto& file) {
    return file.first == "chat_template.json" || file.first.starts_with(kChatTemplatesDir);
  });
  files["chat_template.jinja"] = *job.chat_template;
  return files;
}

}  // namespace zerod
