// Brings the spellings of a conversation to the one that chat templates take.

#ifndef ZEROD_DATA_ROWS_CHAT_ROWS_H_
#define ZEROD_DATA_ROWS_CHAT_ROWS_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "data/rows/row_json.h"

namespace zerod {

struct ChatRow {
  RowJson messages = RowJson::array();  // Each has a `role`, and a string as its `content`.
  RowJson tools;
  std::vector<bool> trained;  // For each of the assistant's messages.

  void Add(std::string_view role, std::string content);
};

// Appends `list`, the messages in the column `name`: Hugging Face's, OpenAI's or ShareGPT's.
absl::Status AddMessages(std::string_view name, RowJson list, bool trained, ChatRow& chat);

}  // namespace zerod

#endif  // ZEROD_DATA_ROWS_CHAT_ROWS_H_
