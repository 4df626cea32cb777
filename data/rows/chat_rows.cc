#include "data/rows/chat_rows.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"

namespace zerod {
namespace {

// Null if there is none.
RowJson Take(RowJson& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end()) return nullptr;
  RowJson value = std::move(*found);
  object.erase(found);
  return value;
}

// Empty for a name that is not known.
std::string_view RoleOf(std::string_view speaker) {
  static constexpr std::pair<std::string_view, std::string_view> kRoles[] = {
      {"system", "system"},       {"user", "user"},      {"human", "user"},
      {"assistant", "assistant"}, {"gpt", "assistant"},  {"chatgpt", "assistant"},
      {"bing", "assistant"},      {"bard", "assistant"}, {"model", "assistant"},
      {"bot", "assistant"},       {"tool", "tool"},      {"function_call", "assistant"},
      {"observation", "tool"},    {"function", "tool"},  {"function_response", "tool"},
      {"developer", "system"},    {"ipython", "ipython"}};
  for (const auto& [name, role] : kRoles) {
    if (speaker == name) return role;
  }
  return "";
}

absl::StatusOr<std::string> TextOf(RowJson content) {
  if (content.is_string()) return std::move(content.get_ref<std::string&>());
  if (content.is_number()) return content.dump();
  if (!content.is_array()) {
    return BadData("its content must be a string or a list of text parts, but its type is ",
                   content.type_name());
  }
  std::string text;
  for (RowJson& part : content) {
    const RowJson piece = part.is_object() ? Take(part, "text") : part;
    if (!piece.is_string()) return BadData("its content has a part that is not text");
    text += piece.get_ref<const std::string&>();
  }
  return text;
}

// OpenAI's files have a call's arguments as a string of JSON, and templates expect an object.
absl::Status UnquoteCalls(RowJson& calls) {
  ZEROD_RETURN_IF_ERROR(Unquote("tool_calls", calls));
  if (!calls.is_array()) return BadData("its tool_calls must be a list");
  for (RowJson& call : calls) {
    RowJson& function = call.contains("function") ? call["function"] : call;
    if (function.contains("arguments")) {
      ZEROD_RETURN_IF_ERROR(Unquote("arguments", function["arguments"]));
    }
  }
  return absl::OkStatus();
}

// ShareGPT has a call, or a list of them, as a message's text.
absl::StatusOr<RowJson> CallsIn(RowJson value) {
  ZEROD_RETURN_IF_ERROR(Unquote("its value", value));
  if (!value.is_array()) value = RowJson::array({std::move(value)});
  RowJson calls = RowJson::array();
  for (RowJson& function : value) {
    if (!function.contains("name")) return BadData("a function_call needs a name and arguments");
    calls.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return calls;
}

absl::Status AddMessage(RowJson message, bool trained, ChatRow& chat) {
  if (!message.is_object()) {
    return BadData("it must be an object with a role and content, but its type is ",
                   message.type_name());
  }
  RowJson speaker = Take(message, "role");
  RowJson content = Take(message, "content");
  if (speaker.is_null()) speaker = Take(message, "from");
  if (content.is_null()) content = Take(message, "value");
  if (!speaker.is_string()) return BadData("it has no 'role' or 'from'");
  const std::string name = absl::AsciiStrToLower(speaker.get_ref<const std::string&>());
  const std::string_view role = RoleOf(name);
  if (role.empty()) {
    return BadData("the role '", name, "' is not system, user, assistant or tool");
  }

  RowJson calls = Take(message, "tool_calls");
  if (name == "function_call") {
    ZEROD_ASSIGN_OR_RETURN(calls, CallsIn(std::exchange(content, nullptr)));
  }
  if (content.is_null() && calls.empty()) return BadData("it has no 'content' or 'value'");
  if (content.is_object() && role == "tool") content = content.dump();
  ZEROD_ASSIGN_OR_RETURN(std::string text, TextOf(content.is_null() ? "" : std::move(content)));
  const RowJson weight = Take(message, "weight");
  if (role == "assistant" && !weight.is_null() && weight != 0 && weight != 1) {
    return BadData("its weight must be 0 or 1");
  }

  chat.Add(role, std::move(text));
  if (role == "assistant") chat.trained.back() = trained && weight != 0;
  RowJson& added = chat.messages.back();
  if (!calls.empty()) {
    ZEROD_RETURN_IF_ERROR(UnquoteCalls(calls));
    added["tool_calls"] = std::move(calls);
  }
  for (const auto& [key, value] : message.items()) {
    if (!value.is_null()) added[key] = value;
  }
  return absl::OkStatus();
}

}  // namespace

void ChatRow::Add(std::string_view role, std::string content) {
  RowJson& message = messages.emplace_back(RowJson::object());
  message["role"] = role;
  message["content"] = std::move(content);
  if (role == "assistant") trained.push_back(true);
}

absl::Status AddMessages(std::string_view name, RowJson list, bool trained, ChatRow& chat) {
  ZEROD_RETURN_IF_ERROR(Unquote(name, list));
  if (!list.is_array()) {
    return BadData(name, " must be a list of messages, but its type is ", list.type_name());
  }
  for (size_t i = 0; i < list.size(); ++i) {
    const absl::Status status = AddMessage(std::move(list[i]), trained, chat);
    if (!status.ok()) return BadData(name, "[", i, "]: ", status.message());
  }
  return absl::OkStatus();
}

}  // namespace zerod
