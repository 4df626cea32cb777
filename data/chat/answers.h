// Finds the assistant's answers in a rendered chat.
//
// A template with {% generation %} marks them itself. In any other, a message's *turn* is what the
// iteration of the loop over the messages wrote for it. So it does not matter how the template
// would have shown a shorter chat, or what the messages say. An answer is a turn without its
// *header*, which is what the template writes to prompt for it, and without what follows its
// end-of-turn token. A second rendering, with a mark in each message, checks that each is where it
// belongs.

#ifndef ZEROD_DATA_CHAT_ANSWERS_H_
#define ZEROD_DATA_CHAT_ANSWERS_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "data/chat/messages.h"
#include "data/jinja/template.h"
#include "data/tokenizer/encoding.h"

namespace zerod {

struct Chat {
  std::span<const ChatMessage> messages;
  jinja::Value tools;

  Chat First(size_t count) const { return {messages.first(count), tools}; }
};

struct RenderedChat {
  std::string text;
  std::vector<Span> answers;  // In order.
  // By message.
  std::vector<std::optional<Span>> turns;  // Of the answers, unless the template has tags.
  std::vector<bool> lacks_content;         // The template shows none of it.
};

// Thread-safe.
class AnswerFinder {
 public:
  // `variables` are such as bos_token. Their names must outlive this, and the first of a name
  // counts.
  AnswerFinder(std::shared_ptr<const jinja::Template> chat_template, jinja::Variables variables);

  // For the same template, with further variables or other values for some.
  AnswerFinder With(jinja::Variables variables) const;

  absl::StatusOr<RenderedChat> Render(const Chat& chat) const;
  // The text alone, with no checks.
  absl::StatusOr<jinja::Rendering> Run(const Chat& chat, bool prompts = false) const;

 private:
  // A rendering, with the turn of each answer.
  struct Layout {
    jinja::Rendering rendering;
    std::vector<std::optional<Span>> turns;  // By message.
  };
  // What surrounds the content of a plain answer in its turn.
  struct Frame {
    std::string opening;
    std::string closing;
  };
  // What a sample chat shows of the template.
  struct Habits {
    std::string prompt;
    std::vector<Frame> frames;  // Of an earlier answer, and of the last.
  };

  absl::StatusOr<Layout> LayOut(const Chat& chat) const;
  absl::StatusOr<Span> TurnByPrefixes(const Chat& chat, size_t index, std::string_view text) const;
  Chat Sample(std::span<const ChatMessage> messages) const;
  std::string_view ProbeReasoningKey() const;
  absl::StatusOr<Habits> Probe() const;
  absl::StatusOr<std::string> PromptOf(const Chat& chat, const jinja::Rendering& prompted) const;
  absl::StatusOr<size_t> FindBegin(const Chat& chat, size_t index, std::string_view text,
                                   Span turn) const;
  size_t FindEnd(std::string_view text, Span answer) const;
  absl::Status CheckPlaces(const Chat& chat, RenderedChat& result) const;
  absl::Status Undecided(size_t index, std::string_view why) const;

  std::shared_ptr<const jinja::Template> template_;
  jinja::Variables variables_;
  std::string eos_;
  std::string_view reasoning_key_;  // Empty if the template shows none of kReasoningKeys.
  absl::StatusOr<Habits> habits_;
};

}  // namespace zerod

#endif  // ZEROD_DATA_CHAT_ANSWERS_H_
