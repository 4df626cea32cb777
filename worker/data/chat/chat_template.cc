#include "worker/data/chat/chat_template.h"

namespace zerod {

absl::StatusOr<ChatTemplate> ChatTemplate::Load(const std::filesystem::path& /*model_dir*/,
                                                const Tokenizer& /*tokenizer*/,
                                                const std::filesystem::path& /*file*/) {
  return absl::UnimplementedError("chat templates are not supported");
}

absl::StatusOr<ChatEncoding> ChatTemplate::Encode(const nlohmann::ordered_json& /*messages*/,
                                                  const nlohmann::ordered_json& /*tools*/) const {
  return absl::UnimplementedError("chat templates are not supported");
}

}  // namespace zerod
