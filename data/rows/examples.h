// Turns rows and pieces of text into tokens and labels.

#ifndef ZEROD_DATA_ROWS_EXAMPLES_H_
#define ZEROD_DATA_ROWS_EXAMPLES_H_

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "data/chat/chat_template.h"
#include "data/data_request.h"
#include "data/readers/records.h"
#include "data/rows/row_json.h"
#include "data/tokenizer/tokenizer.h"
#include "data/warnings.h"

namespace zerod {

struct Example {
  enum class Kind {
    kRunningText,  // Of any length, and with no labels: it goes on in the next of its kind.
    kWholeRow,
    kPackable,  // It fits in a row, and has a target.
  };

  Kind kind = Kind::kPackable;
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
};

struct ExampleBatch {
  std::vector<Example> list;
  Warnings warnings;
  int64_t skipped_rows = 0;
  std::set<int32_t> end_tokens;  // Those that end the answers.
};

// The value of --chat-template-kwargs, as an object.
absl::StatusOr<RowJson> ParseTemplateKwargs(std::string_view text);

// Thread-safe. Errors are InvalidArgument, and name the place.
class ExampleMaker {
 public:
  explicit ExampleMaker(const DataRequest& request) : request_(request) {}

  // Loads it on first use.
  const absl::StatusOr<Tokenizer>& tokenizer();

  // The pieces of a file are cut where Tokenizer::FindCut() allows.
  absl::Status AddText(std::string_view piece, bool first, bool last,
                       const std::filesystem::path& file, ExampleBatch& out);
  absl::Status AddRow(const Record& record, const std::filesystem::path& file, ExampleBatch& out);

  // A line for each thing that transformers has had to do. Call it when no other call is under way.
  std::vector<std::string> ListFallbacks() const;

 private:
  class RowEncoder;

  const absl::StatusOr<ChatTemplate>& chat_template();

  const DataRequest& request_;
  std::once_flag tokenizer_loaded_;
  absl::StatusOr<Tokenizer> tokenizer_;
  std::string why_foreign_;  // Of the tokenizer.
  std::once_flag template_loaded_;
  absl::StatusOr<ChatTemplate> template_;
};

}  // namespace zerod

#endif  // ZEROD_DATA_ROWS_EXAMPLES_H_
