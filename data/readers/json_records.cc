#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"
#include "data/readers/records.h"

namespace zerod {
namespace {

// Files that were joined with `cat` keep theirs.
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

// Finds where a JSON value ends, a piece at a time. It leaves all checks to the parser.
class ValueScanner {
 public:
  // `text` begins with the value, and extends that of the call before. Returns the value's length,
  // or npos if that needs more text.
  size_t Scan(std::string_view text) {
    for (; at_ < text.size(); ++at_) {
      const char c = text[at_];
      if (in_string_) {
        if (c == '\n') return at_ + 1;  // No string has one, so the parser will name this place.
        if (c == '\\') ++at_;
        in_string_ = c != '"';
      } else if (c == '"') {
        in_string_ = true;
      } else if (c == '{' || c == '[') {
        ++depth_;
      } else if (depth_ == 0 && at_ > 0 && (c == ',' || c == ']' || c == '\n')) {
        return at_;
      } else if ((c == '}' || c == ']') && --depth_ <= 0) {
        return at_ + 1;
      }
    }
    return std::string_view::npos;
  }

 private:
  size_t at_ = 0;
  int64_t depth_ = 0;
  bool in_string_ = false;
};

class JsonRecords final : public RecordReader {
 public:
  explicit JsonRecords(TextReader text) : text_(std::move(text)) {}

  absl::StatusOr<bool> Next(Record& record) override {
    ZEROD_RETURN_IF_ERROR(SkipToRow());
    if (text_.window().empty()) {
      if (!in_array_) return false;
      return Error("the file ends before the ] of its array, so it may be truncated");
    }
    ZEROD_ASSIGN_OR_RETURN(const size_t length, FindEnd());
    ++rows_;
    const bool shares_line = std::exchange(last_line_, text_.line()) == text_.line();
    record.place = {.line = text_.line(), .row = shares_line ? rows_ : 0};
    record.json = text_.window().substr(0, length);
    text_.Skip(length);
    return true;
  }

  int64_t position() const override { return text_.position(); }

 private:
  enum class Layout { kUnknown, kLines, kValues };

  absl::Status Error(std::string_view what) const {
    return BadData(RowPlace{text_.line()}.In(text_.path()), ": ", what);
  }

  // Rows have a line each, unless the file begins with an array or with a line that runs on.
  static Layout LayoutOf(std::string_view start) {
    if (start[0] == '[') return Layout::kValues;
    const size_t end = start.find('\n');
    if (end == std::string_view::npos) return Layout::kLines;
    const char last = absl::StripTrailingAsciiWhitespace(start.substr(0, end)).back();
    return absl::StrContains("{[,:", last) ? Layout::kValues : Layout::kLines;
  }

  absl::Status SkipToRow() {
    while (true) {
      while (text_.window().empty()) {
        if (text_.done()) return absl::OkStatus();
        ZEROD_RETURN_IF_ERROR(text_.ReadMore());
      }
      const std::string_view window = text_.window();
      const std::string_view rest =
          absl::StripPrefix(absl::StripLeadingAsciiWhitespace(window), kByteOrderMark);
      if (rest.size() < window.size()) {
        text_.Skip(window.size() - rest.size());
        continue;
      }
      if (layout_ == Layout::kUnknown) layout_ = LayoutOf(window);
      if (layout_ == Layout::kLines) return absl::OkStatus();
      if (window[0] == (in_array_ ? ']' : '[')) {
        in_array_ = !in_array_;
      } else if (window[0] != ',') {
        return absl::OkStatus();
      }
      text_.Skip(1);
    }
  }

  absl::StatusOr<size_t> FindEnd() {
    ValueScanner scanner;
    for (size_t searched = 0;;) {
      const std::string_view window = text_.window();
      const size_t end =
          layout_ == Layout::kLines ? window.find('\n', searched) : scanner.Scan(window);
      if (std::min(end, window.size()) > kMaxRowBytes) {
        return Error(absl::StrCat(RowTooLarge(), ", or it lacks a closing bracket"));
      }
      if (end != std::string_view::npos) return end;
      if (text_.done()) return window.size();
      searched = window.size();
      ZEROD_RETURN_IF_ERROR(text_.ReadMore());
    }
  }

  TextReader text_;
  Layout layout_ = Layout::kUnknown;
  bool in_array_ = false;
  int64_t rows_ = 0;
  int64_t last_line_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> ReadJsonRecords(TextReader text) {
  return std::make_unique<JsonRecords>(std::move(text));
}

}  // namespace zerod
