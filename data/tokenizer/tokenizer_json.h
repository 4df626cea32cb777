// From tokenizer.json to a pipeline.

#ifndef ZEROD_DATA_TOKENIZER_TOKENIZER_JSON_H_
#define ZEROD_DATA_TOKENIZER_TOKENIZER_JSON_H_

#include <filesystem>

#include "absl/status/statusor.h"
#include "data/tokenizer/pipeline.h"
#include "data/tokenizer/tokenizer_config.h"

namespace zerod {

// Reads a tokenizer.json and applies `config` to it. A part that is not supported is
// InvalidArgument, by name.
absl::StatusOr<Pipeline> ReadTokenizerJson(const std::filesystem::path& file,
                                           const TokenizerConfig& config);

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_TOKENIZER_JSON_H_
