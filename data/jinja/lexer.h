// From a template's text to tokens.

#ifndef ZEROD_DATA_JINJA_LEXER_H_
#define ZEROD_DATA_JINJA_LEXER_H_

#include <string>
#include <string_view>
#include <vector>

namespace zerod::jinja {

struct Token {
  enum class Kind {
    kText,  // Outside all tags.
    kBeginPrint,
    kEndPrint,
    kBeginTag,
    kEndTag,
    kName,
    kString,  // With its escapes resolved.
    kInt,
    kFloat,
    kSymbol,
    kEnd,
  };

  Kind kind = Kind::kEnd;
  std::string text;
  int line = 0;
};

// Takes valid UTF-8. It drops comments and the white space that trim_blocks, lstrip_blocks and the
// minus signs remove. The last token is kEnd.
std::vector<Token> Tokenize(std::string_view source);

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_LEXER_H_
