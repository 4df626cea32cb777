// Finds the chat templates among a model's files.

#ifndef ZEROD_DATA_CHAT_TEMPLATE_FILES_H_
#define ZEROD_DATA_CHAT_TEMPLATE_FILES_H_

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace zerod {

struct TemplateSource {
  std::string origin;  // For messages.
  std::string text;
};

// A model's chat templates by name, of which the usual one is "default". There may be none.
absl::StatusOr<std::map<std::string, TemplateSource>> ReadChatTemplates(
    const std::filesystem::path& model_dir);

absl::StatusOr<TemplateSource> ReadTemplateFile(const std::filesystem::path& file);

}  // namespace zerod

#endif  // ZEROD_DATA_CHAT_TEMPLATE_FILES_H_
