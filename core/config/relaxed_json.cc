#include "core/config/relaxed_json.h"

#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/config/flat_json.h"
#include "core/text_encoding.h"
#include "nlohmann/json.hpp"

namespace zerod {
namespace {

// A quote does too, so that a lost comma cannot turn the next key into text.
bool EndsBareWord(std::string_view rest) {
  return absl::StrContains(",:{}[]#\"\r\n", rest.front()) || rest.starts_with("//") ||
         rest.starts_with("/*");
}

class Rewriter {
 public:
  explicit Rewriter(std::string_view text) : rest_(text) {}

  std::string Run() && {
    while (!rest_.empty()) {
      if (SkipBlank()) continue;
      const char c = rest_.front();
      if (c == '}' || c == ']') {
        if (comma_ != std::string::npos) out_[comma_] = ' ';
        if (!open_.empty()) open_.pop_back();
        Emit(Take(1), /*ends_value=*/true);
      } else if (c == ',' || c == ':') {
        const bool after_value = after_value_;
        Emit(Take(1), /*ends_value=*/false);
        if (c == ',' && after_value) comma_ = out_.size() - 1;
      } else {
        BeginValue(c);
      }
    }
    return std::move(out_);
  }

 private:
  std::string_view Take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void Emit(std::string_view token, bool ends_value) {
    out_ += token;
    after_value_ = ends_value;
    after_colon_ = token == ":";
    after_line_ = false;
    comma_ = std::string::npos;
  }

  // White space and comments.
  bool SkipBlank() {
    size_t length = 0;
    if (absl::ascii_isspace(static_cast<unsigned char>(rest_.front()))) {
      length = 1;
    } else if (rest_.starts_with('#') || rest_.starts_with("//")) {
      length = rest_.find_first_of("\r\n");
    } else if (rest_.starts_with("/*") && comments_end_) {
      const size_t end = rest_.find("*/", 2);
      comments_end_ = end != std::string_view::npos;
      length = comments_end_ ? end + 2 : 0;
    }
    for (const char c : Take(length)) {
      after_line_ = after_line_ || c == '\n' || c == '\r';
      out_ += c == '\n' ? c : ' ';
    }
    return length > 0;
  }

  void BeginValue(char c) {
    if (after_value_ && after_line_ && !open_.empty()) out_ += ',';
    if (c == '{' || c == '[') {
      open_ += c;
      Emit(Take(1), /*ends_value=*/false);
    } else {
      Emit(c == '"' || c == '\'' ? Quoted(c) : Bare(), /*ends_value=*/true);
    }
  }

  std::string Quoted(char quote) {
    std::string token = "\"";
    for (Take(1); !rest_.empty() && rest_.front() != '\n';) {
      const std::string_view piece = Take(rest_.front() == '\\' ? 2 : 1);
      if (piece.front() == quote) return token + '"';
      token += piece == "\"" ? "\\\"" : piece == "\\'" ? "'" : piece;
    }
    return token;
  }

  std::string Bare() {
    const bool is_key = !after_colon_ && open_.ends_with('{');
    size_t end = 1;
    while (end < rest_.size() && !EndsBareWord(rest_.substr(end))) ++end;
    const std::string_view word = absl::StripTrailingAsciiWhitespace(rest_.substr(0, end));
    Take(word.size());
    if (is_key) return JsonLeaf::String(word).text;
    if (word == "True" || word == "False") return absl::AsciiStrToLower(word);
    if (word == "None") return "null";
    return nlohmann::json::accept(word) ? std::string(word) : JsonLeaf::String(word).text;
  }

  std::string_view rest_;
  std::string out_;
  std::string open_;                  // The brackets that are not closed yet.
  size_t comma_ = std::string::npos;  // Where it is in `out_`, if the last token was one.
  bool after_value_ = false;
  bool after_colon_ = false;
  bool after_line_ = false;   // A line has ended since the last token.
  bool comments_end_ = true;  // False once a search for "*/" has failed, as all later ones would.
};

}  // namespace

std::string StrictJson(std::string_view text) {
  const std::string_view encoding = ConsumeByteOrderMark(text);
  if (encoding.empty() || encoding == kUtf8) return Rewriter(text).Run();
  // What does not decode stays as it is, for the parser to find.
  std::string utf8;
  text.remove_prefix(AppendDecoded(text, encoding, utf8));
  return Rewriter(utf8.append(text.size() > 1 ? text : "")).Run();
}

}  // namespace zerod
