// Turns the user's data into a token cache.

#ifndef ZEROD_WORKER_DATA_PREPARE_DATA_H_
#define ZEROD_WORKER_DATA_PREPARE_DATA_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

struct DataRequest {
  std::filesystem::path data;       // A text file, JSON Lines with input_ids, or a folder of them.
  std::filesystem::path model_dir;  // Its tokenizer.json is read only if there is text.
  int64_t vocab = 0;
  std::optional<int64_t> eos_token;  // Ends each text file.
  int64_t text_row_tokens = 0;       // Text is cut into rows of this length.
  int64_t max_row_tokens = 0;        // A longer row of input_ids is cut short, with a warning.
};

// Writes `cache_file`, whole or not at all, and returns warnings for the user. Bad data is an
// InvalidArgument error that names the file and the line.
absl::StatusOr<std::vector<std::string>> PrepareData(const DataRequest& request,
                                                     const std::filesystem::path& cache_file);

}  // namespace zerod

#endif  // ZEROD_WORKER_DATA_PREPARE_DATA_H_
