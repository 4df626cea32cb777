// Strings such as <|endoftext|> that become one token wherever they stand in the text.

#ifndef ZEROD_DATA_TOKENIZER_ADDED_TOKENS_H_
#define ZEROD_DATA_TOKENIZER_ADDED_TOKENS_H_

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "data/tokenizer/encoding.h"

namespace zerod {

class AddedTokens {
 public:
  struct Token {
    int32_t id = 0;
    bool lstrip = false;       // Swallows the space before it.
    bool rstrip = false;       // Swallows the space after it.
    bool single_word = false;  // Does not count inside a word.
  };
  struct Match {
    Span content;
    Span with_space;  // That it swallows.
    int32_t id = 0;
  };

  void Add(const std::string& content, Token token);

  // The leftmost match in text[from:], and of those the longest.
  std::optional<Match> Find(std::string_view text, size_t from) const;

 private:
  absl::flat_hash_map<std::string, Token> tokens_;
  std::array<std::set<size_t, std::greater<>>, 256> lengths_by_first_byte_;
};

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_ADDED_TOKENS_H_
