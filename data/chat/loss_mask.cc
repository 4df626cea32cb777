#include "data/chat/loss_mask.h"

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "data/tokenizer/unicode.h"

namespace zerod {
namespace {

constexpr size_t kMaxMaskedParts = 4096;  // Each takes a rendering.

absl::StatusOr<std::vector<Span>> TrainedAnswers(const Chat& chat, const std::vector<Span>& answers,
                                                 const std::vector<size_t>& masked) {
  if (masked.empty()) return answers;
  const auto said = std::ranges::count_if(chat.messages, &ChatMessage::is_answer);
  if (said != std::ssize(answers)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the chat template shows ", answers.size(), " answers for the assistant's ",
                     said, " messages, so those to train on cannot be told from the others"));
  }
  std::vector<Span> trained;
  for (size_t i = 0, answer = 0; i < chat.messages.size(); ++i) {
    if (!chat.messages[i].is_answer()) continue;
    if (!std::ranges::binary_search(masked, i)) trained.push_back(answers[answer]);
    ++answer;
  }
  return trained;
}

int64_t CountVisible(std::string_view text, Span span) {
  return std::ranges::count_if(text.substr(span.begin, span.end - span.begin),
                               [](char c) { return !absl::ascii_isspace(c); });
}

// What changes in `text` when the part is replaced, however the template trims or splits it.
absl::StatusOr<Span> LocatePart(const AnswerFinder& finder, const Chat& chat, std::string_view text,
                                const LossMask::Part& part) {
  std::vector<ChatMessage> messages(chat.messages.begin(), chat.messages.end());
  ChatMessage& message = messages[part.message];
  std::string changed(message.text(part.key));
  changed.replace(part.span.begin, part.span.end - part.span.begin, "\ufdd0");  // A noncharacter.
  message = message.With(part.key, std::move(changed));
  ZEROD_ASSIGN_OR_RETURN(const jinja::Rendering other, finder.Run({messages, chat.tools}));

  Span span{.begin = absl::FindLongestCommonPrefix(text, other.text).size()};
  const std::string_view other_rest = std::string_view(other.text).substr(span.begin);
  span.end =
      text.size() - absl::FindLongestCommonSuffix(text.substr(span.begin), other_rest).size();
  const auto splits = [text](size_t at) {
    return at < text.size() && IsContinuationByte(text[at]);
  };
  while (splits(span.begin)) --span.begin;
  while (splits(span.end)) ++span.end;
  const std::string_view said = chat.messages[part.message].text(part.key);
  if (CountVisible(text, span) > CountVisible(said, part.span)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the chat template rearranges message ", part.message + 1,
                     ", so the parts to train on cannot be told from the others"));
  }
  return span;
}

std::vector<Span> SpansWithout(const std::vector<Span>& spans, Span hole) {
  std::vector<Span> rest;
  for (const Span& span : spans) {
    for (const Span side : {Span{span.begin, std::min(span.end, hole.begin)},
                            Span{std::max(span.begin, hole.end), span.end}}) {
      if (side.begin < side.end) rest.push_back(side);
    }
  }
  return rest;
}

}  // namespace

absl::StatusOr<std::vector<Span>> TargetSpans(const AnswerFinder& finder, const Chat& chat,
                                              const RenderedChat& rendered, const LossMask& mask) {
  if (mask.parts.size() > kMaxMaskedParts) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the chat has more than the limit of ", kMaxMaskedParts, " parts that are not trained on"));
  }
  ZEROD_ASSIGN_OR_RETURN(std::vector<Span> targets,
                         TrainedAnswers(chat, rendered.answers, mask.messages));
  for (const LossMask::Part& part : mask.parts) {
    ZEROD_ASSIGN_OR_RETURN(const Span hole, LocatePart(finder, chat, rendered.text, part));
    targets = SpansWithout(targets, hole);
  }
  return targets;
}

}  // namespace zerod
