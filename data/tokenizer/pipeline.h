// The stages of a tokenizer, as tokenizer.json lists them, and a text's way through them.

#ifndef ZEROD_DATA_TOKENIZER_PIPELINE_H_
#define ZEROD_DATA_TOKENIZER_PIPELINE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/encoding.h"
#include "data/tokenizer/pattern.h"
#include "data/tokenizer/unicode.h"

namespace zerod {

// Where a piece of text begins. It decides whether a space is put in front.
enum class Place {
  kStart,     // Of the document.
  kAfterCut,  // In the middle of what would otherwise be one piece.
  kLater,     // After an added token or another piece.
};

struct Pipeline {
  // Only one of `form`, `prefix` and `pattern` is set.
  struct Normalizer {
    std::optional<NormalForm> form;
    std::string prefix;
    std::optional<Pattern> pattern;
    std::string replacement;
  };

  // Changes, and then splits, each piece that the one before it made.
  struct PreTokenizer {
    enum class Prefix { kNever, kAtStart, kAlways };

    std::string space = " ";         // What a space becomes.
    Prefix prefix = Prefix::kNever;  // Which pieces get a `space` in front, if they have none.
    std::optional<Pattern> pattern;
    bool matches_only = false;
  };

  absl::StatusOr<std::string> Normalized(std::string_view text, Place place) const;

  AddedTokens raw_tokens;
  std::vector<Normalizer> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  Bpe bpe;
  std::vector<int32_t> leading_ids;
  std::vector<int32_t> trailing_ids;

  absl::flat_hash_map<int32_t, std::string> token_bytes;
  absl::flat_hash_set<int32_t> added_ids;
  std::optional<int32_t> eos_id;
};

// Appends the tokens of valid UTF-8 to `out`.
struct PipelineRun {
  absl::Status Encode(std::string_view text, Place place) const;
  // For a text in which there is none of the raw tokens.
  absl::Status EncodePlain(std::string_view text, Place place) const;
  // For a text that has come as far as the pre-tokenizer `step`.
  absl::Status EncodePiece(std::string_view piece, Place place, size_t step) const;

  const Pipeline& pipeline;
  Bpe::Workspace& workspace;
  Encoding& out;
  bool show_seams = false;
};

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_PIPELINE_H_
