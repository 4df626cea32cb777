#include "data/rows/chat_rows.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "core/status_macros.h"
#include "data/chat/messages.h"
#include "data/readers/bad_data.h"
#include "data/rows/loss_flags.h"

namespace zerod {
namespace {

// Null if there is none.
RowJson Take(RowJson& object, std::string_view key) {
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

bool HasNullKey(const RowJson& value) {
  return value.is_structured() && std::ranges::any_of(value, [&value](const RowJson& item) {
           return (value.is_object() && item.is_null()) || HasNullKey(item);
         });
}

// Adds one message to a chat.
class MessageReader {
 public:
  explicit MessageReader(ChatRow& chat) : chat_(chat) {}

  absl::Status Read(RowJson message, bool trained) {
    if (!message.is_object()) {
      return BadData("it must be an object with a role and content, but its type is ",
                     message.type_name());
    }
    RowJson speaker = Take(message, "role");
    if (speaker.is_null()) speaker = Take(message, "from");
    if (!speaker.is_string()) return BadData("it has no 'role' or 'from'");
    const std::string name = absl::AsciiStrToLower(speaker.get_ref<const std::string&>());
    role_ = RoleOf(name);
    if (role_.empty()) {
      return BadData("the role '", name, "' is not system, user, assistant or tool");
    }
    ZEROD_ASSIGN_OR_RETURN(const std::optional<bool> flag, TakeLossFlags(message));
    trained_ = flag.value_or(trained && role_ == "assistant");

    RowJson content = Take(message, "content");
    if (content.is_null()) content = Take(message, "value");
    ZEROD_RETURN_IF_ERROR(AddCalls(Take(message, "tool_calls")));
    ZEROD_RETURN_IF_ERROR(AddFunctions(Take(message, "function_call")));
    if (name == "function_call") {
      ZEROD_RETURN_IF_ERROR(AddFunctions(std::exchange(content, nullptr)));
    }
    if (content.is_null() && calls_.empty()) return BadData("it has no 'content' or 'value'");
    if (content.is_object() && role_ == "tool") content = content.dump();
    ZEROD_RETURN_IF_ERROR(AddReasoning(message));
    ZEROD_RETURN_IF_ERROR(AddText("content", std::move(content)));
    ZEROD_RETURN_IF_ERROR(Mask());
    Append(message);
    return absl::OkStatus();
  }

 private:
  struct Piece {
    std::string_view key;
    Span span;
    bool trained = false;
  };

  // As OpenAI has them. Its files have the arguments as a string of JSON, and templates expect an
  // object.
  absl::Status AddCalls(RowJson calls) {
    const bool is_quoted = calls.is_string();
    ZEROD_RETURN_IF_ERROR(Unquote("tool_calls", calls));
    if (calls.empty()) return absl::OkStatus();
    if (!calls.is_array()) return BadData("its tool_calls must be a list");
    for (RowJson& call : calls) {
      if (!call.is_object()) return BadData("each of its tool_calls must be an object");
      ZEROD_RETURN_IF_ERROR(RequireTheMessagesFlag(TakeLossFlags(call)));
      RowJson& function = call.contains("function") ? call["function"] : call;
      if (function.contains("arguments")) {
        chat_.has_nulls |= !is_quoted && HasNullKey(function["arguments"]);
        ZEROD_RETURN_IF_ERROR(Unquote("arguments", function["arguments"]));
      }
      calls_.push_back(std::move(call));
    }
    return absl::OkStatus();
  }

  // A name with arguments, or a list of those.
  absl::Status AddFunctions(RowJson functions) {
    const bool is_quoted = functions.is_string();
    ZEROD_RETURN_IF_ERROR(Unquote("its function_call", functions));
    if (functions.empty()) return absl::OkStatus();
    if (!functions.is_array()) functions = RowJson::array({std::move(functions)});
    RowJson calls = RowJson::array();
    for (RowJson& function : functions) {
      if (!function.contains("name")) return BadData("a function_call needs a name and arguments");
      calls.push_back({{"type", "function"}, {"function", std::move(function)}});
    }
    return AddCalls(is_quoted ? RowJson(calls.dump()) : std::move(calls));
  }

  absl::Status RequireTheMessagesFlag(const absl::StatusOr<std::optional<bool>>& flag) const {
    if (!flag.ok() || flag->value_or(trained_) == trained_) return flag.status();
    return BadData("a tool call cannot be trained on otherwise than its message");
  }

  absl::Status AddReasoning(RowJson& message) {
    RowJson first;
    for (const std::string_view key : kReasoningKeys) {
      const auto found = message.find(key);
      if (found == message.end() || HoldsNothing(*found)) continue;
      if (*found == first) {  // Some servers repeat it under a second key.
        message.erase(found);
      } else if (first.is_null() && (found->is_string() || found->is_array())) {
        first = Take(message, key);
        reasoning_key_ = key;
      }
    }
    return AddText(reasoning_key_, std::move(first));
  }

  absl::Status AddText(std::string_view key, RowJson value) {
    if (value.is_number()) value = value.dump();
    if (value.is_string()) {
      AddPiece(key, value.get_ref<const std::string&>(), trained_);
    } else if (value.is_array()) {
      for (RowJson& part : value) ZEROD_RETURN_IF_ERROR(AddPart(key, std::move(part)));
    } else if (!value.is_null()) {
      return BadData("its content must be a string or a list of text parts, but its type is ",
                     value.type_name());
    }
    return absl::OkStatus();
  }

  absl::Status AddPart(std::string_view key, RowJson part) {
    if (part.is_string()) return AddText(key, std::move(part));
    if (!part.is_object()) return BadData("its ", key, " has a part that is not text");
    ZEROD_ASSIGN_OR_RETURN(const std::optional<bool> flag, TakeLossFlags(part));
    const RowJson type = Take(part, "type");
    const bool is_reasoning = type == "reasoning" || type == "thinking";
    RowJson text = Take(part, "text");
    // An image's part has a `value` too.
    if (type.is_null() || type == "text" || type == "tool_call" || is_reasoning) {
      if (text.is_null()) text = Take(part, "value");
      if (text.is_null()) text = Take(part, "content");
      if (text.is_null() && is_reasoning) text = Take(part, type.get_ref<const std::string&>());
    }
    for (const auto& [other, value] : part.items()) {
      if (!value.is_null())
        chat_.unused_keys.insert(absl::StrCat("messages[].", key, "[].", other));
    }
    if (type == "tool_call" && !text.is_null()) {
      ZEROD_RETURN_IF_ERROR(RequireTheMessagesFlag(flag));
      return AddFunctions(std::move(text));
    }
    if (!text.is_string()) return BadData("its ", key, " has a part that is not text");
    AddPiece(is_reasoning ? reasoning_key_ : key, text.get_ref<const std::string&>(),
             flag.value_or(trained_));
    return absl::OkStatus();
  }

  void AddPiece(std::string_view key, std::string_view text, bool trained) {
    if (text.empty()) return;
    std::string& whole = key == "content" ? content_ : reasoning_;
    if (pieces_.empty() || pieces_.back().key != key || pieces_.back().trained != trained) {
      pieces_.push_back({key, {.begin = whole.size()}, trained});
    }
    whole += text;
    pieces_.back().span.end = whole.size();
  }

  absl::Status Mask() {
    const bool has_trained_text = std::ranges::any_of(pieces_, &Piece::trained);
    if (role_ != "assistant") {
      if (!trained_ && !has_trained_text) return absl::OkStatus();
      return BadData(
          "it is marked to be trained on, but zerod trains only on the assistant's "
          "messages. Remove the mark, or give input_ids with labels");
    }
    const size_t index = chat_.messages.size();
    const bool has_only_text = !pieces_.empty() && calls_.empty();
    if (!has_trained_text && (!trained_ || has_only_text)) {
      chat_.mask.messages.push_back(index);
      return absl::OkStatus();
    }
    if (!calls_.empty()) ZEROD_RETURN_IF_ERROR(RequireTheMessagesFlag(std::optional(true)));
    for (const Piece& piece : pieces_) {
      if (!piece.trained) chat_.mask.parts.push_back({index, std::string(piece.key), piece.span});
    }
    return absl::OkStatus();
  }

  // The template gets the `rest` of the message's keys too.
  void Append(const RowJson& rest) {
    chat_.Add(role_, std::move(content_));
    RowJson& added = chat_.messages.back();
    if (!calls_.empty()) added["tool_calls"] = std::move(calls_);
    for (const auto& [key, value] : rest.items()) {
      if (!value.is_null()) added[key] = value;
    }
    if (reasoning_.empty()) return;
    if (!HoldsNothing(Take(added, reasoning_key_))) {
      chat_.unused_keys.insert(absl::StrCat("messages[].", reasoning_key_));
    }
    added[std::string(reasoning_key_)] = std::move(reasoning_);
  }

  ChatRow& chat_;
  std::string_view role_;
  bool trained_ = false;  // Unless a part says otherwise.
  std::string content_;
  std::string_view reasoning_key_ = kReasoningKeys[0];
  std::string reasoning_;
  std::vector<Piece> pieces_;  // Of those two texts.
  RowJson calls_ = RowJson::array();
};

}  // namespace

void ChatRow::Add(std::string_view role, std::string content) {
  RowJson& message = messages.emplace_back(RowJson::object());
  message["role"] = role;
  message["content"] = std::move(content);
}

void ChatRow::Prepend(std::string system) {
  messages.insert(messages.begin(), RowJson{{"role", "system"}, {"content", std::move(system)}});
  for (size_t& index : mask.messages) ++index;
  for (LossMask::Part& part : mask.parts) ++part.message;
}

absl::Status SetTools(RowJson tools, ChatRow& chat) {
  chat.has_nulls |= HasNullKey(tools);
  ZEROD_RETURN_IF_ERROR(Unquote("tools", tools));
  if (!tools.is_null() && !tools.is_array()) return BadData("tools must be a list");
  if (!tools.empty()) chat.tools = std::move(tools);
  return absl::OkStatus();
}

absl::Status AddMessages(std::string_view name, RowJson list, bool trained, ChatRow& chat) {
  ZEROD_RETURN_IF_ERROR(Unquote(name, list));
  if (!list.is_array()) {
    return BadData(name, " must be a list of messages, but its type is ", list.type_name());
  }
  for (size_t i = 0; i < list.size(); ++i) {
    const absl::Status status = MessageReader(chat).Read(std::move(list[i]), trained);
    if (!status.ok()) return BadData(name, "[", i, "]: ", status.message());
  }
  return absl::OkStatus();
}

}  // namespace zerod
