#include "data/chat/template_files.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "data/tokenizer/tokenizer_config.h"
#include "storage/files.h"

namespace zerod {
namespace {

using Json = nlohmann::json;
using Templates = std::map<std::string, TemplateSource>;

// The key "chat_template" holds one, or a list of {name, template}, or an object by name.
absl::Status ReadFromJson(const std::filesystem::path& file, Templates& templates) {
  const auto add = [&](const std::string& name, const Json& text) {
    const std::string which = name == "default" ? "" : absl::StrCat(" '", name, "'");
    templates[name] = {absl::StrCat("the chat template", which, " in ", file.string()),
                       text.get<std::string>()};
  };
  return ReadTokenizerFile(file, [&](const Json& root) {
    const Json entry = root.value("chat_template", Json());
    if (entry.is_array()) {
      for (const Json& one : entry) add(one.at("name").get<std::string>(), one.at("template"));
    } else if (entry.is_object()) {
      for (const auto& [name, text] : entry.get_ref<const Json::object_t&>()) add(name, text);
    } else if (!entry.is_null()) {
      add("default", entry);
    }
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<TemplateSource> ReadTemplateFile(const std::filesystem::path& file) {
  const absl::StatusOr<std::string> text = ReadFile(file);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  ZEROD_RETURN_IF_ERROR(RefuseGitLfsPointer(file, *text));
  return TemplateSource{file.string(), std::string(absl::StripPrefix(*text, "\xef\xbb\xbf"))};
}

absl::StatusOr<Templates> ReadChatTemplates(const std::filesystem::path& model_dir) {
  const std::pair<const char*, const char*> files[] = {
      {"default", "chat_template.jinja"}, {"tool_use", "additional_chat_templates/tool_use.jinja"}};
  Templates templates;
  for (const auto& [name, file] : files) {
    if (!IsFile(model_dir / file)) continue;
    ZEROD_ASSIGN_OR_RETURN(templates[name], ReadTemplateFile(model_dir / file));
  }
  for (const char* file : {"tokenizer_config.json", "chat_template.json"}) {
    if (templates.empty() && IsFile(model_dir / file)) {
      ZEROD_RETURN_IF_ERROR(ReadFromJson(model_dir / file, templates));
    }
  }
  return templates;
}

}  // namespace zerod
