// Takes what the data excludes from the loss out of a rendered chat's answers.

#ifndef ZEROD_DATA_CHAT_LOSS_MASK_H_
#define ZEROD_DATA_CHAT_LOSS_MASK_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/chat/answers.h"
#include "data/tokenizer/encoding.h"

namespace zerod {

// What the assistant says, but is not trained on.
struct LossMask {
  // A piece of the string that a message has under `key`.
  struct Part {
    size_t message = 0;
    std::string key;
    Span span;
  };

  std::vector<size_t> messages;  // Their indexes, rising.
  std::vector<Part> parts;
};

// The spans of `rendered.text` to train on, in order.
absl::StatusOr<std::vector<Span>> TargetSpans(const AnswerFinder& finder, const Chat& chat,
                                              const RenderedChat& rendered, const LossMask& mask);

}  // namespace zerod

#endif  // ZEROD_DATA_CHAT_LOSS_MASK_H_
