// Turns a conversation into tokens with the model's own chat template, and finds the assistant's.

#ifndef ZEROD_DATA_CHAT_CHAT_TEMPLATE_H_
#define ZEROD_DATA_CHAT_CHAT_TEMPLATE_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "data/chat/loss_mask.h"
#include "data/chat/omissions.h"
#include "data/tokenizer/tokenizer.h"

namespace zerod {

struct ChatEncoding {
  std::string text;
  std::vector<int32_t> ids;     // Complete: nothing is to be put before or after them.
  std::vector<bool> is_target;  // For each id: it is part of an answer, or ends one.
  int64_t lost_bytes = 0;
  // The special token that ends the last answer that is trained on, if one does.
  std::optional<int32_t> end_token;
  Omissions omissions;
};

// Thread-safe, and cheap to copy. Every error is InvalidArgument unless it says otherwise.
class ChatTemplate {
 public:
  // Reads the model's template, or `file` (Jinja) in its place. NotFound if the model has none.
  // `transformers`, if set, renders one that uses more of Jinja than zerod has.
  static absl::StatusOr<ChatTemplate> Load(
      const std::filesystem::path& model_dir, const Tokenizer& tokenizer,
      const std::filesystem::path& file = {},
      const std::shared_ptr<Transformers>& transformers = nullptr);

  // `messages` is a list of objects with a `role`, as `apply_chat_template` takes it, and `tools` a
  // list or null. `kwargs` is an object of further variables for the template, or null. A chat
  // without an assistant's message has no target.
  absl::StatusOr<ChatEncoding> Encode(const nlohmann::ordered_json& messages,
                                      const nlohmann::ordered_json& tools,
                                      const nlohmann::ordered_json& kwargs = nullptr,
                                      const LossMask& mask = {}) const;

  // Why transformers has had to render a chat. Empty if it has not.
  std::string why_foreign() const;

 private:
  struct State;

  explicit ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace zerod

#endif  // ZEROD_DATA_CHAT_CHAT_TEMPLATE_H_
