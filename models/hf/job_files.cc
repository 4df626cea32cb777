#include "models/hf/job_files.h"

#include "models/hf/folder_layout.h"

namespace zerod {

std::map<std::string, std::string> WithJobsChatTemplate(std::map<std::string, std::string> files,
                                                        const BuiltInSpec& job) {
  if (!job.chat_template) return files;
  // One in tokenizer_config.json may stay, since transformers prefers the file.
  std::erase_if(files, [](const auto& file) {
    return file.first == "chat_template.json" || file.first.starts_with(kChatTemplatesDir);
  });
  files["chat_template.jinja"] = *job.chat_template;
  return files;
}

}  // namespace zerod
