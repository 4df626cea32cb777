// A conversation's messages, checked and ready for a template.

#ifndef ZEROD_DATA_CHAT_MESSAGES_H_
#define ZEROD_DATA_CHAT_MESSAGES_H_

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "data/jinja/value.h"

namespace zerod {

struct ChatMessage {
  static ChatMessage Plain(std::string_view role, std::string_view content);

  bool is_answer() const { return role == "assistant"; }
  // Empty unless the content is a string.
  std::string_view content() const;
  ChatMessage WithContent(std::string text) const;

  std::string role;
  jinja::Value fields;  // What the template sees.
  std::vector<std::string> called_tools;
};

// InvalidArgument, naming the message, if one has no role or nothing to say.
absl::StatusOr<std::vector<ChatMessage>> ReadMessages(const nlohmann::ordered_json& messages);

}  // namespace zerod

#endif  // ZEROD_DATA_CHAT_MESSAGES_H_
