#include "data/chat/omissions.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "data/jinja/python_text.h"

namespace zerod {
namespace {

using jinja::Value;

constexpr char kOmittedSystem[] = "its system message";
constexpr char kOmittedContent[] = "some or all of a message's content";
constexpr char kOmittedReasoning[] =
    "an answer's reasoning, such as its <think> block. To train on it, give --chat-template a copy "
    "of the template that keeps it";
constexpr char kOmittedArguments[] = "some or all of a tool call's arguments";
constexpr char kOmittedTools[] = "some or all of its tools";

// Each takes a rendering. Further keys count as left out.
constexpr int kMostKeysTried = 64;

constexpr std::string_view kEndOfThoughts = "</think>";

// Templates trim, split and escape texts. What lies between the characters at which they do stays
// as it is.
bool ShowsText(std::string_view place, std::string_view text) {
  const auto is_break = [](char c) {
    return static_cast<unsigned char>(c) < ' ' || c == '"' || c == '\'' || c == '\\' || c == '&' ||
           c == '<' || c == '>';
  };
  while (!text.empty()) {
    const size_t length = std::ranges::find_if(text, is_break) - text.begin();
    const std::string_view piece = jinja::Strip(text.substr(0, length));
    const bool is_tag = text.starts_with("think>") || text.starts_with("/think>");
    text.remove_prefix(std::min(length + 1, text.size()));
    if (piece.empty() || is_tag) continue;
    const size_t found = jinja::FindFirst(place, piece);
    if (found == std::string_view::npos) return false;
    place.remove_prefix(found + piece.size());
  }
  return true;
}

// Of the value under `key`. The names of arguments are texts too, but the types of a schema are
// not.
bool ShowsValue(std::string_view place, std::string_view key, const Value& value) {
  if (value.is_string()) return ShowsText(place, value.string());
  if (value.is_list()) {
    return std::ranges::all_of(value.items(),
                               [&](const Value& item) { return ShowsValue(place, key, item); });
  }
  if (!value.is(Value::Kind::kDict)) return true;
  const bool has_names = key == "arguments" || key == "properties";
  for (size_t i = 0; i < value.keys().size(); ++i) {
    const std::string& name = value.keys()[i].string();
    if (has_names && !ShowsText(place, name)) return false;
    if ((has_names || name != "type") && !ShowsValue(place, name, value.items()[i])) return false;
  }
  return true;
}

class OmissionFinder {
 public:
  OmissionFinder(const AnswerFinder& finder, const Chat& chat, const RenderedChat& rendered)
      : finder_(finder), chat_(chat), rendered_(rendered) {}

  Omissions Find() && {
    for (size_t i = 0; i < chat_.messages.size(); ++i) CheckMessage(i);
    int tried = 0;
    for (const std::string_view key : shown_keys_) {
      std::vector<ChatMessage> rest;
      for (const ChatMessage& message : chat_.messages) rest.push_back(message.Without(key));
      if (++tried > kMostKeysTried || RendersTheSame({rest, chat_.tools})) OmitKey(key);
    }
    if (chat_.tools.IsTrue() && (!ShowsValue(rendered_.text, "tools", chat_.tools) ||
                                 RendersTheSame({chat_.messages, Value::None()}))) {
      found_.texts.insert(kOmittedTools);
    }
    return std::move(found_);
  }

 private:
  std::string_view TextIn(Span span) const {
    return std::string_view(rendered_.text).substr(span.begin, span.end - span.begin);
  }

  void CheckMessage(size_t index) {
    const std::optional<Span>& turn = rendered_.turns[index];
    const std::string_view place = turn ? TextIn(*turn) : rendered_.text;
    const std::string_view body = turn ? TextIn(rendered_.answers[answers_++]) : place;
    const Value& fields = chat_.messages[index].fields;
    for (size_t i = 0; i < fields.keys().size(); ++i) {
      const std::string& key = fields.keys()[i].string();
      const Value& value = fields.items()[i];
      if (key == "role" || (!value.IsTrue() && !value.is_number())) continue;
      if (key == "content") {
        CheckContent(index, body, value);
      } else if (key == "tool_calls") {
        for (const Value& call : value.items()) CheckCall(place, call);
      } else if (ShowsValue(place, key, value)) {
        shown_keys_.insert(key);
      } else {
        OmitKey(key);
      }
    }
  }

  void CheckContent(size_t index, std::string_view place, const Value& content) {
    const ChatMessage& message = chat_.messages[index];
    if (rendered_.lacks_content[index]) {
      found_.texts.insert(message.role == "system" ? kOmittedSystem : kOmittedContent);
    } else if (!ShowsValue(place, "content", content)) {
      const size_t end = jinja::FindLast(message.content(), kEndOfThoughts);
      const bool only_thoughts = message.is_answer() && end != std::string_view::npos &&
                                 ShowsText(place, message.content().substr(end));
      found_.texts.insert(only_thoughts ? kOmittedReasoning : kOmittedContent);
    }
  }

  void CheckCall(std::string_view place, const Value& call) {
    for (size_t i = 0; i < call.keys().size(); ++i) {
      const std::string& key = call.keys()[i].string();
      if (key == "type" || ShowsValue(place, key, call.items()[i])) continue;
      if (key == "function" || key == "arguments") {
        found_.texts.insert(kOmittedArguments);
      } else {
        found_.keys.insert(absl::StrCat("messages[].tool_calls[].", key));
      }
    }
  }

  void OmitKey(std::string_view key) {
    if (std::ranges::count(kReasoningKeys, key) > 0) {
      found_.texts.insert(kOmittedReasoning);
    } else {
      found_.keys.insert(absl::StrCat("messages[].", key));
    }
  }

  bool RendersTheSame(const Chat& other) const {
    const absl::StatusOr<jinja::Rendering> rendering = finder_.Run(other);
    return rendering.ok() && rendering->text == rendered_.text;
  }

  const AnswerFinder& finder_;
  const Chat& chat_;
  const RenderedChat& rendered_;
  std::set<std::string_view> shown_keys_;  // Or else their texts are there by chance.
  size_t answers_ = 0;                     // Of the messages so far.
  Omissions found_;
};

}  // namespace

Omissions FindOmissions(const AnswerFinder& finder, const Chat& chat,
                        const RenderedChat& rendered) {
  return OmissionFinder(finder, chat, rendered).Find();
}

}  // namespace zerod
