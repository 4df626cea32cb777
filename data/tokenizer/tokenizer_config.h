// What the files beside tokenizer.json say about a tokenizer, read as `transformers` 5 reads them.

#ifndef ZEROD_DATA_TOKENIZER_TOKENIZER_CONFIG_H_
#define ZEROD_DATA_TOKENIZER_TOKENIZER_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "data/tokenizer/added_tokens.h"

namespace zerod {

struct AddedTokenEntry {
  std::string content;
  AddedTokens::Token token;
  bool normalized = false;  // It is looked for after the normalizers.
  bool is_default = false;  // Of the tokenizer's class; no file names it.
};

struct TokenizerConfig {
  std::string tokenizer_class;  // The one that AutoTokenizer takes, without "Fast".
  std::optional<bool> add_prefix_space;
  bool legacy = false;
  std::vector<AddedTokenEntry> added_tokens;
  // These have no ids. The named ones are by name, such as "bos_token".
  std::map<std::string, AddedTokenEntry> named_tokens;
  std::vector<AddedTokenEntry> extra_tokens;
};

// Every file is optional.
absl::StatusOr<TokenizerConfig> ReadTokenizerConfig(const std::filesystem::path& model_dir);

// From a string, which is a special token, or an object. Throws as nlohmann::json does.
AddedTokenEntry ToAddedToken(const nlohmann::json& entry);

// Gives `read` the content of one of a tokenizer's JSON files. What it returns or throws as an
// error is InvalidArgument with the file's name.
absl::Status ReadTokenizerFile(const std::filesystem::path& file,
                               absl::FunctionRef<absl::Status(const nlohmann::json&)> read);

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_TOKENIZER_CONFIG_H_
