// Which data to read, and how to make rows of it.

#ifndef ZEROD_DATA_DATA_REQUEST_H_
#define ZEROD_DATA_DATA_REQUEST_H_

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace zerod {

enum class DataFormat { kAuto, kText, kJson, kCsv, kTsv, kParquet };

// The parts of a row whose column may have another name, given with --PART-column.
inline constexpr std::array<std::string_view, 8> kColumnParts = {
    "text", "prompt", "completion", "instruction", "input", "output", "messages", "system"};
// For some of those, the column's name.
using ColumnNames = std::map<std::string, std::string, std::less<>>;

struct DataRequest {
  std::filesystem::path data;       // A file, a folder or a glob.
  std::filesystem::path model_dir;  // Its tokenizer and its chat template are read only if needed.
  int64_t vocab = 0;
  std::optional<int64_t> eos_token;  // Ends each text.
  int64_t text_row_tokens = 0;       // Text files are cut into rows of this length.
  int64_t max_row_tokens = 0;        // A longer row of input_ids is cut short, with a warning.
  int64_t example_row_tokens = 0;    // The limit for all other rows, and what they are packed to.
  bool pack = true;
  DataFormat format = DataFormat::kAuto;
  ColumnNames columns;
  std::filesystem::path chat_template;  // In place of the model's, unless empty.
  std::string template_kwargs;  // A JSON object of variables for the template, unless empty.
  std::string split;            // Names, with commas between them. Empty: chosen by `held_out`.
  bool held_out = false;        // Of a folder with splits, take the one for evaluation.
  int threads = 1;              // The rows do not depend on it.
};

}  // namespace zerod

#endif  // ZEROD_DATA_DATA_REQUEST_H_
