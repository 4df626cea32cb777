// Brings the spellings of a conversation to the one that chat templates take.

#ifndef ZEROD_DATA_ROWS_CHAT_ROWS_H_
#define ZEROD_DATA_ROWS_CHAT_ROWS_H_

#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "data/chat/loss_mask.h"
#include "data/rows/row_json.h"

namespace zerod {

struct ChatRow {
  RowJson messages = RowJson::array();  // Each has a `role`, and a string as its `content`.
  RowJson tools;
  LossMask mask;
  std::set<std::string> unused_keys;  // Of the messages' parts.
  // In tools or arguments that were given as objects, where Arrow adds them for missing keys.
  bool has_nulls = false;

  void Add(std::string_view role, std::string content);
  // Puts a system message before all others.
  void Prepend(std::string system);
};

// Appends `list`, the messages in the column `name`: Hugging Face's, OpenAI's or ShareGPT's. An
// answer with no flag of its own is trained on if `trained` is set.
absl::Status AddMessages(std::string_view name, RowJson list, bool trained, ChatRow& chat);

absl::Status SetTools(RowJson tools, ChatRow& chat);

}  // namespace zerod

#endif  // ZEROD_DATA_ROWS_CHAT_ROWS_H_
