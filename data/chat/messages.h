// A conversation's messages, checked and ready for a template.

#ifndef ZEROD_DATA_CHAT_MESSAGES_H_
#define ZEROD_DATA_CHAT_MESSAGES_H_

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "data/jinja/value.h"

namespace zerod {

// The keys under which data sets and templates have an answer's reasoning.
inline constexpr std::array<std::string_view, 3> kReasoningKeys = {"reasoning_content", "thinking",
                                                                   "reasoning"};

struct ChatMessage {
  static ChatMessage Plain(std::string_view role, std::string_view content);

  bool is_answer() const { return role == "assistant"; }
  // Empty unless the key's value is a string.
  std::string_view text(std::string_view key) const;
  std::string_view content() const { return text("content"); }
  ChatMessage With(std::string_view key, std::string text) const;
  ChatMessage Without(std::string_view key) const;

  std::string role;
  jinja::Value fields;  // What the template sees.
  std::vector<std::string> called_tools;
};

// InvalidArgument, naming the message, if one has no role or nothing to say.
absl::StatusOr<std::vector<ChatMessage>> ReadMessages(const nlohmann::ordered_json& messages);

}  // namespace zerod

#endif  // ZEROD_DATA_CHAT_MESSAGES_H_
