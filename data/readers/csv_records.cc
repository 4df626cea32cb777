#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"
#include "data/readers/json_string.h"
#include "data/readers/records.h"

namespace zerod {
namespace {

using Fields = std::vector<std::string>;

constexpr size_t kMaxNameBytes = 1024;  // Every row repeats it.

bool IsBlank(std::string_view field) { return absl::StripAsciiWhitespace(field).empty(); }

class CsvRecords final : public RecordReader {
 public:
  CsvRecords(TextReader text, char delimiter) : text_(std::move(text)), delimiter_(delimiter) {}

  absl::StatusOr<bool> Next(Record& record) override {
    if (names_.empty()) ZEROD_RETURN_IF_ERROR(ReadHeader());
    Fields fields;
    // Files that were joined repeat their header.
    do {
      ZEROD_ASSIGN_OR_RETURN(fields, ReadRow());
      if (fields.empty()) return false;
    } while (fields == header_);

    while (fields.size() > names_.size() && IsBlank(fields.back())) fields.pop_back();
    if (fields.size() < named_ || fields.size() > names_.size()) {
      return Error(absl::StrCat("the row has ", fields.size(), " fields, but the header on line ",
                                header_line_, " has ", names_.size(),
                                ". A field with a delimiter or a line break needs quotes"));
    }
    record.place = {.line = line_};
    record.json = "{";
    for (size_t i = 0; i < fields.size(); ++i) {
      if (names_[i].empty() && IsBlank(fields[i])) continue;
      if (record.json.size() > 1) record.json += ',';
      AppendJsonString(names_[i].empty() ? absl::StrCat("column ", i + 1) : names_[i], record.json);
      record.json += ':';
      AppendJsonString(fields[i], record.json);
    }
    record.json += '}';
    return true;
  }

  int64_t position() const override { return text_.position(); }

 private:
  absl::Status Error(std::string_view what) const {
    return BadData(RowPlace{line_}.In(text_.path()), ": ", what);
  }

  void ChooseDelimiter() {
    const std::string_view window = text_.window();
    std::string_view header =
        window.substr(std::min(window.find_first_not_of(" \n"), window.size()));
    header = header.substr(0, header.find('\n'));
    // Excel's way to name it.
    if (header.size() == 5 && window.starts_with("sep=")) {
      delimiter_ = header[4];
      text_.Skip(header.size());
      return;
    }
    for (const char other : {',', '\t', ';', '|'}) {
      if (std::ranges::count(header, other) > std::ranges::count(header, delimiter_)) {
        delimiter_ = other;
      }
    }
    space_follows_ = absl::StrContains(header, std::string{delimiter_, ' '});
  }

  absl::Status ReadHeader() {
    ChooseDelimiter();
    ZEROD_ASSIGN_OR_RETURN(header_, ReadRow());
    header_line_ = line_;
    std::set<std::string_view> seen;
    for (const std::string& field : header_) {
      const std::string_view name = absl::StripAsciiWhitespace(field);
      if (name.size() > kMaxNameBytes) {
        return Error(absl::StrCat("a column's name is longer than the limit of ", kMaxNameBytes,
                                  " bytes. A table must begin with its header"));
      }
      names_.emplace_back(name);
      if (name.empty()) continue;
      named_ = names_.size();
      if (!seen.insert(name).second) {
        return Error(absl::StrCat("the header names the column '", name, "' twice"));
      }
    }
    return absl::OkStatus();
  }

  // The next row that is not blank. At the end it has no fields.
  absl::StatusOr<Fields> ReadRow() {
    Fields fields;
    while (std::ranges::all_of(fields, IsBlank)) {
      fields.clear();
      line_ = text_.line();
      ZEROD_ASSIGN_OR_RETURN(const bool more, Reach(0));
      if (!more) break;
      size_t at = text_.window().starts_with("\xef\xbb\xbf") ? 3 : 0;
      for (bool goes_on = true; goes_on;) {
        if (fields.size() == kMaxRowKeys) {
          return Error(absl::StrCat("the row has more than ", kMaxRowKeys, " fields"));
        }
        ZEROD_RETURN_IF_ERROR(ReadField(at, fields.emplace_back()));
        if (at >= text_.window().size()) break;
        goes_on = text_.window()[at++] == delimiter_;
      }
      text_.Skip(at);
    }
    return fields;
  }

  // Reads until the window has a byte at `at`. Returns false if the file ends first.
  absl::StatusOr<bool> Reach(size_t at) {
    if (at > kMaxRowBytes) return Error(absl::StrCat(RowTooLarge(), ", or a quote is not closed"));
    while (at >= text_.window().size()) {
      if (text_.done()) return false;
      ZEROD_RETURN_IF_ERROR(text_.ReadMore());
    }
    return true;
  }

  // The first place from `at` on with a byte that `is_wanted`, or else the end of the file.
  template <typename Predicate>
  absl::StatusOr<size_t> Find(size_t at, Predicate is_wanted) {
    while (true) {
      ZEROD_ASSIGN_OR_RETURN(const bool more, Reach(at));
      if (!more) return at;
      const std::string_view window = text_.window();
      at = std::find_if(window.begin() + at, window.end(), is_wanted) - window.begin();
      if (at < window.size()) return at;
    }
  }

  // Both move `at` to the delimiter or the line break after the field, or to the end of the file.
  absl::Status ReadField(size_t& at, std::string& field) {
    ZEROD_ASSIGN_OR_RETURN(at, Find(at, [this](char c) { return !space_follows_ || c != ' '; }));
    if (text_.window().substr(at).starts_with('"')) {
      ZEROD_ASSIGN_OR_RETURN(const bool whole, ReadQuotedField(at, field));
      if (whole) return absl::OkStatus();
      // Many writers of tab-separated files never quote, so there a quote may be part of the text.
      if (delimiter_ != '\t') {
        return Error("a field's quote is not closed at its end. Write a quote inside it as \"\"");
      }
    }
    const size_t begin = at;
    ZEROD_ASSIGN_OR_RETURN(at, Find(at, [this](char c) { return c == delimiter_ || c == '\n'; }));
    field = text_.window().substr(begin, at - begin);
    return absl::OkStatus();
  }

  absl::StatusOr<bool> ReadQuotedField(size_t& at, std::string& field) {
    size_t quote = at;
    while (true) {
      ZEROD_ASSIGN_OR_RETURN(quote, Find(quote + 1, [](char c) { return c == '"'; }));
      if (quote == text_.window().size()) return false;
      ZEROD_ASSIGN_OR_RETURN(const bool more, Reach(quote + 1));
      if (!more || text_.window()[quote + 1] != '"') break;
      ++quote;
    }
    ZEROD_ASSIGN_OR_RETURN(const size_t end, Find(quote + 1, [](char c) { return c != ' '; }));
    const std::string_view window = text_.window();
    if (end < window.size() && window[end] != delimiter_ && window[end] != '\n') return false;
    field = absl::StrReplaceAll(window.substr(at + 1, quote - at - 1), {{"\"\"", "\""}});
    at = end;
    return true;
  }

  TextReader text_;
  char delimiter_;
  bool space_follows_ = false;  // The delimiter, as in "prompt, completion".
  Fields header_;
  Fields names_;      // Trimmed.
  size_t named_ = 0;  // Up to the last column that has a name.
  int64_t header_line_ = 0;
  int64_t line_ = 0;  // On which the last row began.
};

}  // namespace

std::unique_ptr<RecordReader> ReadCsvRecords(TextReader text, char delimiter) {
  return std::make_unique<CsvRecords>(std::move(text), delimiter);
}

}  // namespace zerod
