#include "data/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "data/jinja/error.h"
#include "data/jinja/python_text.h"
#include "data/tokenizer/unicode.h"

namespace zerod::jinja {
namespace {

bool IsNamePart(char c) { return absl::ascii_isalnum(c) || c == '_' || !absl::ascii_isascii(c); }

// The size of "{% name" with its sign and spaces, if `text` is at a tag of just that word; or 0.
size_t BareTagSize(std::string_view text, std::string_view name) {
  std::string_view rest = text;
  if (!absl::ConsumePrefix(&rest, "{%")) return 0;
  if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
  rest = StripLeft(rest);
  if (!absl::ConsumePrefix(&rest, name)) return 0;
  rest = StripLeft(rest);
  const bool ends = rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
  return ends ? text.size() - rest.size() : 0;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> Run() && {
    while (true) {
      size_t tag = rest_.find('{');
      while (tag != std::string_view::npos &&
             (tag + 1 == rest_.size() || !absl::StrContains("{%#", rest_[tag + 1]))) {
        tag = rest_.find('{', tag + 1);
      }
      if (tag == std::string_view::npos) break;
      TakeTextBefore(tag);
      if (rest_[1] == '#') {
        SkipComment();
      } else if (const size_t size = BareTagSize(rest_, "raw"); size > 0) {
        TakeRaw(size);
      } else {
        TakeTag();
      }
    }
    if (!rest_.empty()) Take(Token::Kind::kText, rest_.size());
    Take(Token::Kind::kEnd, 0);
    return std::move(tokens_);
  }

 private:
  void Skip(size_t size) {
    if (size == 0) return;
    line_ += std::ranges::count(rest_.substr(0, size), '\n');
    at_line_start_ = rest_[size - 1] == '\n';
    rest_.remove_prefix(size);
  }

  void SkipSpace() { Skip(rest_.size() - StripLeft(rest_).size()); }

  void Take(Token::Kind kind, size_t size) {
    tokens_.push_back({kind, std::string(rest_.substr(0, size)), line_});
    Skip(size);
  }

  void TakeTextBefore(size_t tag) {
    std::string_view text = rest_.substr(0, tag);
    const std::string_view sign = rest_.substr(tag + 2, 1);
    if (sign == "-") {
      text = StripRight(text);
    } else if (sign != "+" && rest_[tag + 1] != '{') {
      const size_t line_start = text.rfind('\n') + 1;  // 0 if there is none.
      if ((line_start > 0 || at_line_start_) && StripLeft(text.substr(line_start)).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) Take(Token::Kind::kText, text.size());
    Skip(tag - text.size());
  }

  size_t OpenerSize() const {
    return rest_.size() > 2 && (rest_[2] == '-' || rest_[2] == '+') ? 3 : 2;
  }

  // Skips `closer` with its sign, if it is next, and the space that goes with it.
  bool SkipCloser(std::string_view closer, bool trims_newline) {
    const bool minus = rest_.starts_with('-');
    const bool plus = rest_.starts_with('+') && closer != "}}";
    const size_t sign = minus || plus ? 1 : 0;
    if (!rest_.substr(sign).starts_with(closer)) return false;
    Skip(sign + closer.size());
    if (minus) {
      SkipSpace();
    } else if (!plus && trims_newline && rest_.starts_with('\n')) {
      Skip(1);
    }
    return true;
  }

  void SkipComment() {
    Skip(OpenerSize());
    size_t end = rest_.find("#}");
    if (end == std::string_view::npos) FailAt(line_, "the comment does not end");
    if (end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+')) --end;
    Skip(end);
    SkipCloser("#}", /*trims_newline=*/true);
  }

  void TakeRaw(size_t tag_size) {
    Skip(tag_size);
    SkipCloser("%}", /*trims_newline=*/false);
    size_t end = rest_.find("{%");
    while (end != std::string_view::npos && BareTagSize(rest_.substr(end), "endraw") == 0) {
      end = rest_.find("{%", end + 1);
    }
    if (end == std::string_view::npos) FailAt(line_, "'raw' has no 'endraw'");
    TakeTextBefore(end);
    Skip(BareTagSize(rest_, "endraw"));
    SkipCloser("%}", /*trims_newline=*/true);
  }

  void TakeTag() {
    const bool prints = rest_[1] == '{';
    const std::string_view closer = prints ? "}}" : "%}";
    const int first_line = line_;
    Take(prints ? Token::Kind::kBeginPrint : Token::Kind::kBeginTag, OpenerSize());
    for (int open_braces = 0;;) {
      SkipSpace();
      const int line = line_;
      if (rest_.empty()) FailAt(first_line, "the tag has no '", closer, "'");
      if (open_braces <= 0 && SkipCloser(closer, !prints)) {
        tokens_.push_back(
            {prints ? Token::Kind::kEndPrint : Token::Kind::kEndTag, std::string(closer), line});
        return;
      }
      if (rest_[0] == '"' || rest_[0] == '\'') {
        TakeString();
      } else if (absl::ascii_isdigit(rest_[0])) {
        TakeNumber();
      } else if (IsNamePart(rest_[0])) {
        const size_t size = std::ranges::find_if_not(rest_, IsNamePart) - rest_.begin();
        if (size > kMaxNameBytes) FailAt(line_, "a name has more than ", kMaxNameBytes, " bytes");
        Take(Token::Kind::kName, size);
      } else {
        open_braces += rest_[0] == '{' ? 1 : (rest_[0] == '}' ? -1 : 0);
        TakeSymbol();
      }
    }
  }

  void TakeSymbol() {
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (!rest_.starts_with(symbol)) continue;
      Take(Token::Kind::kSymbol, 2);
      return;
    }
    Take(Token::Kind::kSymbol, 1);
  }

  void TakeNumber() {
    const auto is_at = [&](size_t position, std::string_view characters) {
      return position < rest_.size() && absl::StrContains(characters, rest_[position]);
    };
    const auto after_digits = [&](size_t position) {
      while (is_at(position, "0123456789_")) ++position;
      return position;
    };
    const size_t whole = after_digits(0);
    size_t end = whole;
    if (tokens_.back().text != ".") {  // In a.0.1 they are indices.
      if (is_at(end, ".") && is_at(end + 1, "0123456789")) end = after_digits(end + 1);
      const size_t exponent = end + (is_at(end + 1, "+-") ? 2 : 1);
      if (is_at(end, "eE") && is_at(exponent, "0123456789")) end = after_digits(exponent);
    }
    Take(end == whole ? Token::Kind::kInt : Token::Kind::kFloat, end);
    std::erase(tokens_.back().text, '_');
  }

  void TakeString() {
    std::string text;
    size_t position = 1;
    while (position < rest_.size() && rest_[position] != rest_[0]) {
      if (rest_[position] == '\\' && position + 1 < rest_.size()) {
        position += 1 + AppendEscape(rest_.substr(position + 1), text);
      } else {
        text += rest_[position++];
      }
    }
    if (position == rest_.size()) FailAt(line_, "the string does not end");
    tokens_.push_back({Token::Kind::kString, std::move(text), line_});
    Skip(position + 1);
  }

  // `escape` follows a backslash. Returns how much of it belongs to that.
  size_t AppendEscape(std::string_view escape, std::string& out) const {
    constexpr std::string_view kLetters = "abfnrtv\\'\"";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    const char letter = escape[0];
    if (letter == '\n') return 1;
    if (const size_t found = kLetters.find(letter); found != std::string_view::npos) {
      out += kMeanings[found];
      return 1;
    }
    const bool octal = letter >= '0' && letter <= '7';
    const size_t width = letter == 'x' ? 2 : (letter == 'u' ? 4 : (letter == 'U' ? 8 : 0));
    if (letter == 'N') FailAt(line_, "the escape \\N is not supported");
    if (!octal && width == 0) {
      out += '\\';
      return 0;
    }
    const std::string_view digits = octal ? escape.substr(0, 3) : escape.substr(1, width);
    uint32_t character = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), character, octal ? 8 : 16).ptr;
    if ((!octal && end != digits.begin() + width) || character > 0x10ffff ||
        (character >= 0xd800 && character < 0xe000)) {
      FailAt(line_, "an escape in the string is no character");
    }
    AppendUtf8(character, out);
    return end - escape.begin();
  }

  std::string_view rest_;
  int line_ = 1;
  bool at_line_start_ = true;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Tokenize(std::string_view source) {
  const std::string text = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  return Lexer(absl::StripSuffix(text, "\n")).Run();
}

}  // namespace zerod::jinja
