#include "data/tokenizer/added_tokens.h"

#include "data/tokenizer/unicode.h"

namespace zerod {

void AddedTokens::Add(const std::string& content, Token token) {
  if (content.empty()) return;
  tokens_[content] = token;
  lengths_by_first_byte_[static_cast<uint8_t>(content[0])].insert(content.size());
}

std::optional<AddedTokens::Match> AddedTokens::Find(std::string_view text, size_t from) const {
  if (tokens_.empty()) return std::nullopt;
  for (size_t begin = from; begin < text.size(); ++begin) {
    for (const size_t length : lengths_by_first_byte_[static_cast<uint8_t>(text[begin])]) {
      const auto found = tokens_.find(text.substr(begin, length));
      if (found == tokens_.end()) continue;
      const Token& token = found->second;
      size_t end = begin + found->first.size();
      if (token.single_word && (EndsWithWordCharacter(text.substr(0, begin)) ||
                                StartsWithWordCharacter(text.substr(end)))) {
        begin = end - 1;  // As in Hugging Face, no other token may start inside this one.
        break;
      }
      const Span content{begin, end};
      if (token.lstrip) begin -= TrailingSpace(text.substr(from, begin - from));
      if (token.rstrip) end += LeadingSpace(text.substr(end));
      return Match{content, {begin, end}, token.id};
    }
  }
  return std::nullopt;
}

}  // namespace zerod
