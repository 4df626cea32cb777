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

// `message`, with its reasoning under `wanted`.
ChatMessage WithReasoningUnder(std::string_view wanted, const ChatMessage& message) {
  if (wanted.empty() || !message.text(wanted).empty()) return message;
  for (const std::string_view key : kReasoningKeys) {
    const std::string_view reasoning = message.text(key);
    if (!reasoning.empty()) return message.Without(key).With(wanted, std::string(reasoning));
  }
  return message;
}

// A template may write one answer in several generation blocks.
std::vector<Span> JoinTouching(const std::vector<Span>& blocks) {
  std::vector<Span> joined;
  for (const Span& block : blocks) {
    if (!joined.empty() && joined.back().end == block.begin) {
      joined.back().end = block.end;
    } else if (block.begin < block.end) {
      joined.push_back(block);
    }
  }
  return joined;
}

}  // namespace

AnswerFinder::AnswerFinder(std::shared_ptr<const jinja::Template> chat_template,
                           jinja::Variables variables)
    : template_(std::move(chat_template)), variables_(std::move(variables)) {
  for (const auto& [name, token] : variables_) {
    if (name == "eos_token" && token.is_string() && eos_.empty()) eos_ = token.string();
  }
  reasoning_key_ = ProbeReasoningKey();
  habits_ = Probe();
}

AnswerFinder AnswerFinder::With(jinja::Variables variables) const {
  variables.insert(variables.end(), variables_.begin(), variables_.end());
  return {template_, std::move(variables)};
}

absl::Status AnswerFinder::Undecided(size_t index, std::string_view why) const {
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot tell which text is the answer in message ", index + 1, ": ", template_->name(), " ",
      why, ". Put {% generation %} and {% endgeneration %} around the answers in a copy of it"));
}

absl::StatusOr<Rendering> AnswerFinder::Run(const Chat& chat, bool prompts) const {
  std::vector<Value> messages;
  for (const ChatMessage& message : chat.messages) {
    const int index = static_cast<int>(messages.size());
    messages.push_back(WithReasoningUnder(reasoning_key_, message).fields.Tagged(index));
  }
  jinja::Variables variables = {{"messages", Value::List(std::move(messages))},
                                {"tools", chat.tools},
                                {"add_generation_prompt", Value::Bool(prompts)}};
  variables.insert(variables.end(), variables_.begin(), variables_.end());
  variables.emplace_back("documents", Value::None());
  return template_->Render(variables);
}

absl::StatusOr<AnswerFinder::Layout> AnswerFinder::LayOut(const Chat& chat) const {
  Layout layout;
  ZEROD_ASSIGN_OR_RETURN(layout.rendering, Run(chat, /*prompts=*/false));
  layout.turns.resize(chat.messages.size());
  if (template_->has_generation_tag()) return layout;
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

Chat AnswerFinder::Sample(std::span<const ChatMessage> messages) const {
  Chat chat{messages, Value::None()};
  if (!Run(chat).ok()) chat.tools = Value::List({});  // The template is one for tools.
  return chat;
}

std::string_view AnswerFinder::ProbeReasoningKey() const {
  const std::string mark = UnusedMark("");
  ChatMessage messages[] = {ChatMessage::Plain("user", "?"), ChatMessage::Plain("assistant", "!")};
  for (const std::string_view key : kReasoningKeys) {
    messages[1] = messages[1].With(key, absl::StrCat(mark, key, ":"));
  }
  const absl::StatusOr<Rendering> rendering = Run(Sample(messages));
  for (const std::string_view key : kReasoningKeys) {
    if (rendering.ok() && absl::StrContains(rendering->text, messages[1].text(key))) return key;
  }
  return "";
}

absl::StatusOr<AnswerFinder::Habits> AnswerFinder::Probe() const {
  Habits habits;
  if (template_->has_generation_tag()) return habits;
  const std::string mark = UnusedMark("");
  const ChatMessage question = ChatMessage::Plain("user", "?");
  const ChatMessage answer = ChatMessage::Plain("assistant", mark);
  const ChatMessage messages[] = {question, answer, question, answer};
  const Chat chat = Sample(messages);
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
    marked.push_back(
        content.empty() ? message
                        : message.With("content", absl::StrCat(content, mark, marked.size(), ":")));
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
      return absl::InvalidArgumentError(absl::StrCat(template_->name(), " leaves out the call of '",
                                                     tool, "' in message ", i + 1));
    }
    result.lacks_content.push_back(!is_shown[i] && !message.content().empty());
    // Many templates show only the calls of a message that has some.
    if (result.lacks_content[i] && message.called_tools.empty() && message.role != "system") {
      return absl::InvalidArgumentError(absl::StrCat(template_->name(), " leaves out message ",
                                                     i + 1, ", whose role is '", message.role,
                                                     "'"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<RenderedChat> AnswerFinder::Render(const Chat& chat) const {
  ZEROD_ASSIGN_OR_RETURN(Layout layout, LayOut(chat));
  RenderedChat result{std::move(layout.rendering.text), std::move(layout.rendering.generations),
                      std::move(layout.turns)};
  if (result.answers.size() > kMaxGenerations) {
    return absl::InvalidArgumentError(absl::StrCat(template_->name(),
                                                   " writes more than the limit of ",
                                                   kMaxGenerations, " generation blocks"));
  }
  ZEROD_RETURN_IF_ERROR(CheckPlaces(chat, result));
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (!chat.messages[i].is_answer()) continue;
    if (template_->has_generation_tag()) {
      if (result.answers.empty()) return Undecided(i, "reaches none of its generation tags");
      result.answers = JoinTouching(result.answers);
      break;
    }
    if (!habits_.ok()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "in a sample chat of two questions and answers: ", habits_.status().message()));
    }
    Span answer = *result.turns[i];
    ZEROD_ASSIGN_OR_RETURN(answer.begin, FindBegin(chat, i, result.text, answer));
    answer.end = FindEnd(result.text, answer);
    result.answers.push_back(answer);
  }
  return result;
}

}  // namespace zerod
