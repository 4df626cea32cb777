// Byte-level BPE, giving the ids that Hugging Face's `tokenizers` gives for the same file.

#ifndef ZEROD_WORKER_DATA_TOKENIZER_H_
#define ZEROD_WORKER_DATA_TOKENIZER_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/data/added_tokens.h"
#include "worker/data/bpe.h"
#include "worker/data/pattern.h"
#include "worker/data/unicode.h"

namespace zerod {

// Not thread-safe.
class Tokenizer {
 public:
  // Reads a tokenizer.json. A part that is not supported is InvalidArgument, by name.
  static absl::StatusOr<Tokenizer> Load(const std::filesystem::path& file);

  // Appends the tokens of `text`, without those of the template.
  absl::Status Encode(std::string_view text, Encoding& out);

  // For a text that arrives in pieces: encodes and erases as much of `text` as cannot depend on
  // what follows, perhaps none. Encode() takes the last of it.
  absl::Status EncodeSettled(std::string& text, Encoding& out);

  // What the tokenizer's template puts around a document, such as <|begin_of_text|>.
  const std::vector<int32_t>& leading_ids() const { return leading_ids_; }
  const std::vector<int32_t>& trailing_ids() const { return trailing_ids_; }

 private:
  friend class TokenizerJson;

  // A pre-tokenizer: it splits each piece that the step before it made.
  struct Step {
    Pattern pattern;
    bool matches_only = false;
    bool add_prefix_space = false;
  };

  std::string Normalized(std::string_view text) const;
  absl::Status EncodePiece(std::string_view piece, size_t step, Encoding& out);
  absl::StatusOr<bool> CanCut(std::string_view text, size_t position);

  // The pipeline, in order.
  AddedTokens raw_tokens_;
  std::vector<NormalForm> normal_forms_;
  AddedTokens normalized_tokens_;
  std::vector<Step> steps_;
  Bpe bpe_;
  std::vector<int32_t> leading_ids_;
  std::vector<int32_t> trailing_ids_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_DATA_TOKENIZER_H_
