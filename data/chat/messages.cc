#include "data/chat/messages.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "data/jinja/template.h"

namespace zerod {
namespace {

using jinja::Value;
using Kind = Value::Kind;

// Each answer takes a rendering of the chat before it, and each call a search.
constexpr size_t kMaxMessages = 4096;
constexpr size_t kMaxToolCalls = 4096;

const std::string* StringAt(const Value& dict, std::string_view key) {
  const Value* found = dict.Find(key);
  return found != nullptr && found->is_string() ? &found->string() : nullptr;
}

absl::StatusOr<std::vector<std::string>> NamesOf(const Value& calls) {
  if (!calls.is_list()) return absl::InvalidArgumentError("has tool_calls that are not a list");
  std::vector<std::string> names;
  for (const Value& call : calls.items()) {
    const Value* function = call.Find("function");
    const std::string* name = StringAt(function != nullptr ? *function : call, "name");
    if (name == nullptr) return absl::InvalidArgumentError("has a tool call without a name");
    names.push_back(*name);
  }
  return names;
}

absl::StatusOr<ChatMessage> ReadMessage(const Value& given) {
  const std::string* role = StringAt(given, "role");
  if (role == nullptr) return absl::InvalidArgumentError("is not an object with a role");
  const bool is_result = *role == "tool" || *role == "ipython";  // That may be any JSON.
  ChatMessage message{.role = *role, .fields = given};
  if (const Value* calls = given.Find("tool_calls"); calls != nullptr && calls->IsTrue()) {
    ZEROD_ASSIGN_OR_RETURN(message.called_tools, NamesOf(*calls));
  }
  const Value* content = message.fields.Find("content");
  if (content == nullptr || content->is(Kind::kNone)) {
    if (message.called_tools.empty()) return absl::InvalidArgumentError("has no content");
  } else if (!content->is_string() && !is_result) {
    return absl::InvalidArgumentError(
        absl::StrCat("has ", content->Describe(), " as its content, not text"));
  }
  return message;
}

}  // namespace

ChatMessage ChatMessage::Plain(std::string_view role, std::string_view content) {
  return {.role = std::string(role),
          .fields = Value::Dict({Value::Text("role"), Value::Text("content")},
                                {Value::Text(role), Value::Text(content)})};
}

std::string_view ChatMessage::text(std::string_view key) const {
  const std::string* found = StringAt(fields, key);
  return found != nullptr ? std::string_view(*found) : "";
}

ChatMessage ChatMessage::With(std::string_view key, std::string text) const {
  jinja::DictBuilder changed{fields.keys(), fields.items()};
  changed.Set(Value::Text(key), Value::String(std::move(text)));
  return {role, changed.Finish(), called_tools};
}

ChatMessage ChatMessage::Without(std::string_view key) const {
  jinja::DictBuilder rest;
  for (size_t i = 0; i < fields.keys().size(); ++i) {
    if (fields.keys()[i].string() == key) continue;
    rest.keys.push_back(fields.keys()[i]);
    rest.items.push_back(fields.items()[i]);
  }
  return {role, rest.Finish(), called_tools};
}

absl::StatusOr<std::vector<ChatMessage>> ReadMessages(const nlohmann::ordered_json& messages) {
  ZEROD_ASSIGN_OR_RETURN(const Value all, jinja::FromJson(messages));
  if (!all.is_list()) return absl::InvalidArgumentError("the messages are not a list");
  if (all.items().empty()) return absl::InvalidArgumentError("the chat has no messages");
  if (all.items().size() > kMaxMessages) {
    return absl::InvalidArgumentError(
        absl::StrCat("the chat has more than the limit of ", kMaxMessages, " messages"));
  }
  std::vector<ChatMessage> result;
  size_t calls = 0;
  for (const Value& given : all.items()) {
    absl::StatusOr<ChatMessage> message = ReadMessage(given);
    if (!message.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("message ", result.size() + 1, " ", message.status().message()));
    }
    calls += message->called_tools.size();
    result.push_back(*std::move(message));
  }
  if (calls > kMaxToolCalls) {
    return absl::InvalidArgumentError(
        absl::StrCat("the chat has more than the limit of ", kMaxToolCalls, " tool calls"));
  }
  return result;
}

}  // namespace zerod
