// Byte-pair encoding of single words. A word starts as one symbol for each *unit*: a byte in a
// byte-level vocabulary, and otherwise a character.
//
// SentencePiece-style tokenizers do not split words, so a whole text is one. But no merge can cross
// a *seam*, a place between two units that no merge in the table brings together. So a long word is
// encoded as its parts between seams, which are short and recur.

#ifndef ZEROD_DATA_TOKENIZER_BPE_H_
#define ZEROD_DATA_TOKENIZER_BPE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "data/tokenizer/encoding.h"

namespace zerod {

class Bpe {
 public:
  static constexpr int32_t kNone = -1;

  // Tokens are spelled as in tokenizer.json.
  struct Definition {
    absl::flat_hash_map<std::string, int32_t> vocab;
    std::vector<std::pair<std::string, std::string>> merges;  // The earlier merges first.
    bool byte_level = false;     // Each byte is spelled as a visible character.
    bool byte_fallback = false;  // An unknown character becomes tokens such as <0xE2>.
    bool ignore_merges = false;  // A word that is in the vocabulary is one token.
    std::optional<std::string> unknown_token;
    bool fuse_unknown = false;
  };

  // What one thread keeps between words. Its size is bounded, but for the longest part.
  class Workspace {
    friend class Bpe;

    struct Cached {
      uint32_t offset;  // In `cached_ids_`.
      uint16_t count;
      uint16_t lost_bytes;
    };
    // A link in a list. A symbol that has merged into the one before it has no id.
    struct Symbol {
      int32_t id;
      int32_t previous;
      int32_t next;
    };

    absl::flat_hash_map<std::string, Cached> cache_;
    std::vector<int32_t> cached_ids_;
    std::vector<Symbol> symbols_;
    std::vector<std::pair<int32_t, int32_t>> heap_;  // A merge's rank and its left symbol.
  };

  static absl::StatusOr<Bpe> Create(const Definition& definition);

  // Appends the tokens of `word`, in O(n log n). With `show_seams`, kNone follows each part.
  void Encode(std::string_view word, bool show_seams, Workspace& workspace, Encoding& out) const;

  // The text that a token of this vocabulary stands for.
  std::string BytesOf(std::string_view token) const;

 private:
  struct Merge {
    int32_t rank;
    int32_t id;
  };

  // Returns the unit at `position` as the vocabulary spells it, and moves past it.
  char32_t NextUnit(std::string_view word, size_t& position) const;
  bool IsSeam(char32_t left, char32_t right) const;
  void EncodePart(std::string_view part, Workspace& workspace, Encoding& out) const;
  void EncodeUncached(std::string_view part, Workspace& workspace, Encoding& out) const;
  void MergeSymbols(Workspace& workspace) const;

  bool byte_level_ = false;
  bool byte_fallback_ = false;
  absl::flat_hash_map<char32_t, int32_t> unit_ids_;
  std::array<int32_t, 256> fallback_ids_{};
  absl::flat_hash_map<uint64_t, Merge> merges_;            // By the pair of ids.
  absl::flat_hash_set<uint64_t> joined_units_;             // The pairs that are no seam.
  absl::flat_hash_map<std::string, int32_t> whole_words_;  // Empty unless merges are ignored.
  int32_t unknown_id_ = kNone;
  bool fuse_unknown_ = false;
  bool unknown_stands_alone_ = false;  // It always falls back to tokens that never merge.
};

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_BPE_H_
