// Which data to read, and how to make rows of it.

#ifndef ZEROD_DATA_DATA_REQUEST_H_
#define ZEROD_DATA_DATA_REQUEST_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>
#include "core/seed.h"

namespace zerod {

class Transformers;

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

  std::vector<std::filesystem::path> more_data;  // Their rows follow, each read as `data` is.
  // That share of the examples, or of a text's rows, is kept apart: left out, or all that is read.
  double eval_fraction = 0;
  bool reads_fraction = false;
  // If set, it reads a tokenizer or a template that zerod cannot.
  std::shared_ptr<Transformers> transformers;
  bool prefers_transformers = false;  // For any tokenizer.

  // One in each run of 1 / `eval_fraction` is kept apart, so any part of the data has its share.
  bool Takes(int64_t example) const {
    if (eval_fraction == 0) return true;
    const auto run = static_cast<int64_t>((static_cast<double>(example) + 0.5) * eval_fraction);
    const auto start = [this](int64_t number) {
      return static_cast<int64_t>(std::ceil(static_cast<double>(number) / eval_fraction - 0.5));
    };
    const uint64_t length = std::max<int64_t>(start(run + 1) - start(run), 1);
    const auto chosen = static_cast<int64_t>(DeriveSeed(0, "held out", {run}) % length);
    return (example == start(run) + chosen) == reads_fraction;
  }
};

}  // namespace zerod

#endif  // ZEROD_DATA_DATA_REQUEST_H_
