// UTF-8, and what a tokenizer needs to know of Unicode.

#ifndef ZEROD_DATA_TOKENIZER_UNICODE_H_
#define ZEROD_DATA_TOKENIZER_UNICODE_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace zerod {

enum class NormalForm { kNfc, kNfd, kNfkc, kNfkd };

inline bool IsContinuationByte(char byte) { return (byte & 0xc0) == 0x80; }

// The length of the longest start of `bytes` that is whole, valid UTF-8.
size_t ValidUtf8Length(std::string_view bytes);
void AppendUtf8(char32_t code_point, std::string& out);

// The rest take valid UTF-8.

// Returns the character that begins at `position`, and moves past it.
inline char32_t NextCharacter(std::string_view text, size_t& position) {
  const auto lead = static_cast<unsigned char>(text[position++]);
  if (lead < 0x80) return lead;
  int more = lead < 0xe0 ? 1 : (lead < 0xf0 ? 2 : 3);
  char32_t character = lead & (0x3f >> more);
  for (; more > 0; --more) character = (character << 6) | (text[position++] & 0x3f);
  return character;
}
// Where the character that ends at `end` begins.
inline size_t PreviousCharacter(std::string_view text, size_t end) {
  do {
    --end;
  } while (end > 0 && IsContinuationByte(text[end]));
  return end;
}
std::string Normalize(std::string_view text, NormalForm form);
// In bytes. Space is Unicode's White_Space.
size_t LeadingSpace(std::string_view text);
size_t TrailingSpace(std::string_view text);
// Letters, marks, digits and connectors such as the underscore.
bool StartsWithWordCharacter(std::string_view text);
bool EndsWithWordCharacter(std::string_view text);

}  // namespace zerod

#endif  // ZEROD_DATA_TOKENIZER_UNICODE_H_
