#include "data/chat/answers.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "data/tokenizer/unicode.h"
#include "storage/hasher.h"

namespace zerod {
namespace {

using jinja::Rendering;
using jinja::Value;

constexpr size_t kNotFound = std::string_view::npos;
constexpr size_t kMaxGenerations = 8192;  // Each takes tokenizing the text before it.

std::string_view Part(std::string_view text, Span span) {
  return text.substr(span.begin, span.end - span.begin);
}

bool IsBlank(std::string_view text) { return absl::StripAsciiWhitespace(text).empty(); }

std::string_view CommonStart(std::string_view first, std::string_view second) {
  size_t size = absl::FindLongestCommonPrefix(first, second).size();
  while (size < first.size() && IsContinuationByte(first[size])) --size;
  return first.substr(0, size);
}

// A text that no filter changes, and that `text` does not have. Further tries follow from its hash,
// so it cannot hold them all.
std::string UnusedMark(std::string_view text) {
  std::string mark = "@7391604825:";
  for (uint64_t tries = 0; absl::StrContains(text, mark); ++tries) {
    mark = absl::StrCat("@", Checksum(text) + tries, ":");
  }
  return mark;
}

}  // namespace

AnswerFinder::AnswerFinder(jinja::Template chat_template, jinja::Variables special_tokens)
    : template_(std::move(chat_template)), special_tokens_(std::move(special_tokens)) {
  for (const auto& [name, token] : special_tokens_) {
    if (name == "eos_token") eos_ = token.string();
  }
  habits_ = Probe();
}

absl::Status AnswerFinder::Undecided(size_t index, std::string_view why) const {
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot tell which text is the answer in message ", index + 1, ": ", template_.name(), " ",
      why, ". Put {% generation %} and {% endgeneration %} around the answers in a copy of it"));
}

absl::StatusOr<Rendering> AnswerFinder::Run(const Chat& chat, bool prompts) const {
  std::vector<Value> messages;
  for (const ChatMessage& message : chat.messages) {
    messages.push_back(message.fields.Tagged(static_cast<int>(messages.size())));
  }
  jinja::Variables variables = {{"messages", Value::List(std::move(messages))},
                                {"tools", chat.tools},
                                {"documents", Value::None()},
                                {"add_generation_prompt", Value::Bool(prompts)}};
  variables.insert(variables.end(), special_tokens_.begin(), special_tokens_.end());
  return template_.Render(variables);
}

absl::StatusOr<AnswerFinder::Layout> AnswerFinder::LayOut(const Chat& chat) const {
  Layout layout;
  ZEROD_ASSIGN_OR_RETURN(layout.rendering, Run(chat, /*prompts=*/false));
  layout.turns.resize(chat.messages.size());
  if (template_.has_generation_tag()) return layout;
  const std::string_view text = layout.rendering.text;
  std::vector<int> iterations(chat.messages.size());
  for (const auto& [index, span] : layout.rendering.iterations) {
    if (!chat.messages[index].is_answer() || IsBlank(Part(text, span))) continue;
    ++iterations[index];
    layout.turns[index] = span;
  }
  size_t last_end = 0;
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (!chat.messages[i].is_answer()) continue;
    if (iterations[i] != 1) {
      ZEROD_ASSIGN_OR_RETURN(layout.turns[i], TurnByPrefixes(chat, i, text));
    }
    if (layout.turns[i]->begin < last_end) return Undecided(i, "shows the answers out of order");
    last_end = layout.turns[i]->end;
  }
  return layout;
}

// For a template that does not write a turn in one iteration: what the message adds to the chat.
absl::StatusOr<Span> AnswerFinder::TurnByPrefixes(const Chat& chat, size_t index,
                                                  std::string_view text) const {
  const absl::StatusOr<Rendering> before = Run(chat.First(index), /*prompts=*/false);
  const absl::StatusOr<Rendering> after = Run(chat.First(index + 1), /*prompts=*/false);
  if (!before.ok() || !after.ok() || !after->text.starts_with(before->text) ||
      !text.starts_with(after->text)) {
    return Undecided(index, "neither writes it in a loop over the messages nor just appends it");
  }
  return Span{before->text.size(), after->text.size()};
}

absl::StatusOr<AnswerFinder::Habits> AnswerFinder::Probe() const {
  Habits habits;
  if (template_.has_generation_tag()) return habits;
  const std::string mark = UnusedMark("");
  const ChatMessage question = ChatMessage::Plain("user", "?");
  const ChatMessage answer = ChatMessage::Plain("assistant", mark);
  const ChatMessage messages[] = {question, answer, question, answer};
  Chat chat{messages, Value::None()};
  if (!Run(chat, /*prompts=*/false).ok()) chat.tools = Value::List({});  // It is one for tools.
  ZEROD_ASSIGN_OR_RETURN(const Layout layout, LayOut(chat));
  for (const size_t index : {1, 3}) {
    const std::string_view turn = Part(layout.rendering.text, *layout.turns[index]);
    const size_t found = turn.find(mark);
    if (found == kNotFound) return Undecided(index, "does not show an answer in its own turn");
    habits.frames.push_back(
        {std::string(turn.substr(0, found)), std::string(turn.substr(found + mark.size()))});
  }
  ZEROD_ASSIGN_OR_RETURN(const Rendering prompted, Run(chat.First(3), /*prompts=*/true));
  ZEROD_ASSIGN_OR_RETURN(habits.prompt, PromptOf(chat.First(3), prompted));
  return habits;
}

// What add_generation_prompt adds. Some templates write it in place of an end-of-text token.
absl::StatusOr<std::string> AnswerFinder::PromptOf(const Chat& chat,
                                                   const Rendering& prompted) const {
  ZEROD_ASSIGN_OR_RETURN(const Rendering plain, Run(chat, /*prompts=*/false));
  if (prompted.text == plain.text) return "";
  size_t begin = CommonStart(prompted.text, plain.text).size();
  if (!prompted.iterations.empty()) begin = std::min(begin, prompted.iterations.back().span.end);
  return prompted.text.substr(begin);
}

absl::StatusOr<size_t> AnswerFinder::FindBegin(const Chat& chat, size_t index,
                                               std::string_view text, Span turn) const {
  const std::string_view whole = Part(text, turn);
  std::string prompt = habits_->prompt;
  // A template may refuse what precedes this answer as a chat of its own.
  if (const absl::StatusOr<Rendering> prompted = Run(chat.First(index), /*prompts=*/true);
      prompted.ok()) {
    const size_t size = prompted->text.size();
    // A prompt that stops short of the header counts only if the template prompts at all.
    const size_t least = turn.begin + (habits_->prompt.empty() ? 1 : 0);
    if (size >= least && size <= turn.end && text.starts_with(prompted->text)) return size;
    if (auto own = PromptOf(chat.First(index), *prompted); own.ok()) prompt = *std::move(own);
  }
  if (!prompt.empty() && whole.starts_with(prompt)) return turn.begin + prompt.size();

  // A prompt may go on, with <think> for one, where a turn does not. And without a prompt, the
  // header is whatever precedes the content, but for a space that joins the first word.
  std::optional<size_t> header_size;
  for (const Frame& frame : habits_->frames) {
    const std::string_view header =
        prompt.empty() ? absl::StripSuffix(frame.opening, " ") : CommonStart(prompt, frame.opening);
    if (whole.starts_with(header) && (!header.empty() || IsBlank(frame.opening))) {
      header_size = std::max(header_size.value_or(0), header.size());
    }
  }
  if (!header_size.has_value()) return Undecided(index, "does not begin it as it prompts for one");
  return turn.begin + *header_size;
}

size_t AnswerFinder::FindEnd(std::string_view text, Span answer) const {
  const std::string_view body = Part(text, answer);
  for (const Frame& frame : habits_->frames) {
    const size_t eos = eos_.empty() ? kNotFound : frame.closing.find(eos_);
    if (eos != kNotFound && body.ends_with(frame.closing.substr(eos))) {
      return answer.end - (frame.closing.size() - eos - eos_.size());
    }
  }
  const std::string& closing = habits_->frames.back().closing;
  if (!IsBlank(closing)) return answer.begin + absl::StripTrailingAsciiWhitespace(body).size();
  // Nothing ends the turn, unless the template does so after its iteration.
  const std::string_view next = absl::StripLeadingAsciiWhitespace(text.substr(answer.end));
  if (!eos_.empty() && next.starts_with(eos_)) return text.size() - next.size() + eos_.size();
  return answer.begin + absl::StripSuffix(body, closing).size();
}

absl::Status AnswerFinder::CheckPlaces(const Chat& chat, RenderedChat& result) const {
  const std::string mark = UnusedMark(result.text);
  std::vector<ChatMessage> marked;
  for (const ChatMessage& message : chat.messages) {
    const std::string_view content = message.content();
    marked.push_back(content.empty()
                         ? message
                         : message.WithContent(absl::StrCat(content, mark, marked.size(), ":")));
  }
  ZEROD_ASSIGN_OR_RETURN(const Layout layout, LayOut({marked, chat.tools}));
  const std::string_view text = layout.rendering.text;
  std::vector<bool> is_shown(marked.size());
  size_t owner = 0;  // The first message whose turn does not end before the mark.
  for (size_t at = text.find(mark); at != kNotFound; at = text.find(mark, at + 1)) {
    const std::string_view rest = text.substr(at + mark.size());
    size_t index = 0;
    if (!absl::SimpleAtoi(rest.substr(0, rest.find(':')), &index) || index >= marked.size())
      continue;
    is_shown[index] = true;
    while (owner < marked.size() && layout.turns[owner].value_or(Span()).end <= at) ++owner;
    const bool in_answer = owner < marked.size() && layout.turns[owner]->begin <= at;
    if (in_answer && owner != index) return Undecided(owner, "puts another message in its turn");
    if (!in_answer && layout.turns[index].has_value()) {
      return Undecided(index, "shows it outside its turn");
    }
  }

  for (size_t i = 0; i < marked.size(); ++i) {
    const ChatMessage& message = chat.messages[i];
    const std::string_view place =
        layout.turns[i].has_value() ? Part(text, *layout.turns[i]) : text;
    for (const std::string& tool : message.called_tools) {
      if (absl::StrContains(place, tool)) continue;
      return absl::InvalidArgumentError(absl::StrCat(template_.name(), " leaves out the call of '",
                                                     tool, "' in message ", i + 1));
    }
    // Many templates show only the calls of a message that has some.
    if (is_shown[i] || message.content().empty() || !message.called_tools.empty()) continue;
    if (message.role != "system") {
      return absl::InvalidArgumentError(absl::StrCat(
          template_.name(), " leaves out message ", i + 1, ", whose role is '", message.role, "'"));
    }
    result.system_left_out = true;
  }
  return absl::OkStatus();
}

absl::StatusOr<RenderedChat> AnswerFinder::Render(std::span<const ChatMessage> messages,
                                                  const Value& tools) const {
  const Chat chat{messages, tools};
  ZEROD_ASSIGN_OR_RETURN(Layout layout, LayOut(chat));
  RenderedChat result{std::move(layout.rendering.text), std::move(layout.rendering.generations)};
  if (result.answers.size() > kMaxGenerations) {
    return absl::InvalidArgumentError(absl::StrCat(template_.name(),
                                                   " writes more than the limit of ",
                                                   kMaxGenerations, " generation blocks"));
  }
  ZEROD_RETURN_IF_ERROR(CheckPlaces(chat, result));
  for (size_t i = 0; i < messages.size(); ++i) {
    if (!messages[i].is_answer()) continue;
    if (template_.has_generation_tag()) {
      if (result.answers.empty()) return Undecided(i, "reaches none of its generation tags");
      break;
    }
    if (!habits_.ok()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "in a sample chat of two questions and answers: ", habits_.status().message()));
    }
    Span answer = *layout.turns[i];
    ZEROD_ASSIGN_OR_RETURN(answer.begin, FindBegin(chat, i, result.text, answer));
    answer.end = FindEnd(result.text, answer);
    result.answers.push_back(answer);
  }
  return result;
}

}  // namespace zerod
