#ifndef ZEROD_WORKER_DATA_BPE_H_
#define ZEROD_WORKER_DATA_BPE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

namespace zerod {

struct Encoding {
  std::vector<int32_t> ids;
  int64_t lost_bytes = 0;  // Of the text, for which the tokenizer has no token.
};

// Byte-pair encoding of single words. Not thread-safe.
class Bpe {
 public:
  // Tokens are spelled as in tokenizer.json, with a visible character for each byte.
  struct Definition {
    absl::flat_hash_map<std::string, int32_t> vocab;
    std::vector<std::pair<std::string, std::string>> merges;  // The earlier merges first.
    bool ignore_merges = false;  // A word that is in the vocabulary is one token.
    std::optional<std::string> unknown_token;
    bool fuse_unknown = false;
  };

  static absl::StatusOr<Bpe> Create(Definition definition);

  // Appends the tokens of `word`, in O(n log n).
  void Encode(std::string_view word, Encoding& out);

 private:
  static constexpr int32_t kNone = -1;

  struct Merge {
    int32_t rank;
    int32_t id;
  };
  // A link in a list. A symbol that has merged into the one before it has no id.
  struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
  };

  void EncodeUncached(std::string_view word, Encoding& out);
  void MergeSymbols();
  const Merge* FindMerge(int32_t position) const;

  std::array<int32_t, 256> byte_ids_{};
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Merge> merges_;
  absl::flat_hash_map<std::string, int32_t> whole_words_;  // Empty unless merges are ignored.
  int32_t unknown_id_ = kNone;
  bool fuse_unknown_ = false;

  absl::flat_hash_map<std::string, Encoding> cache_;
  std::vector<Symbol> symbols_;
  std::vector<std::pair<int32_t, int32_t>> heap_;  // A merge's rank and its left symbol.
};

}  // namespace zerod

#endif  // ZEROD_WORKER_DATA_BPE_H_
