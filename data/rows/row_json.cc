#include "data/rows/row_json.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"

namespace zerod {
namespace {

// The place of the quote that closes the string which opens at `at`, or else the end.
size_t EndOfString(std::string_view text, size_t at) {
  while (true) {
    at = text.find('"', at + 1);
    if (at == std::string_view::npos) return text.size();
    const size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at;
  }
}

// Returns where NaN stands for a value.
absl::StatusOr<std::vector<size_t>> CheckLimits(std::string_view text) {
  std::vector<size_t> nans;
  std::vector<size_t> keys = {0};  // Of each open bracket.
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      at = EndOfString(text, at);
    } else if (c == '{' || c == '[') {
      if (keys.size() > kMaxRowDepth) {
        return BadData("the row is nested deeper than the limit of ", kMaxRowDepth, " levels");
      }
      keys.push_back(0);
    } else if ((c == '}' || c == ']') && keys.size() > 1) {
      keys.pop_back();
    } else if (c == ':' && ++keys.back() > kMaxRowKeys) {
      return BadData("an object has more than the limit of ", kMaxRowKeys, " keys");
    } else if (text.substr(at).starts_with("NaN")) {
      nans.push_back(at);
    }
  }
  return nans;
}

std::string_view Cause(std::string_view parser_message) {
  parser_message = parser_message.substr(0, parser_message.find("last read"));
  if (absl::StrContains(parser_message, "surrogate")) return "a \\u escape is half of a character";
  if (absl::StrContains(parser_message, "UTF-8")) return "a string is not UTF-8";
  if (absl::StrContains(parser_message, "control character")) {
    return "a string has a line break or a tab that is not escaped";
  }
  if (absl::StrContains(parser_message, "; expected end of input")) {
    return "something follows the row. Write one row a line";
  }
  if (absl::StrContains(parser_message, "unexpected '}'") ||
      absl::StrContains(parser_message, "unexpected ']'")) {
    return "a comma is left over, or a value is missing";
  }
  return R"(a row is one object, like {"text": "..."})";
}

}  // namespace

absl::StatusOr<RowJson> ParseRowJson(std::string_view text, int64_t& line) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<size_t> nans, CheckLimits(text));
  std::string without_nans;
  if (!nans.empty()) {
    size_t copied = 0;
    for (const size_t at : nans) {
      without_nans.append(text.substr(copied, at - copied)).append("null");
      copied = at + 3;
    }
    text = without_nans.append(text.substr(copied));
  }
  try {
    return RowJson::parse(text.begin(), text.end());
  } catch (const RowJson::parse_error& error) {
    const std::string_view before = text.substr(0, error.byte - 1);
    line += std::ranges::count(before, '\n');
    return BadData("not valid JSON, at column ", before.size() - before.rfind('\n'), ": ",
                   Cause(error.what()));
  } catch (const RowJson::out_of_range&) {
    return BadData("a number is too large");
  }
}

absl::Status Unquote(std::string_view name, RowJson& value) {
  if (!value.is_string()) return absl::OkStatus();
  const std::string_view text = absl::StripAsciiWhitespace(value.get_ref<const std::string&>());
  if (text.empty()) {
    value = nullptr;
  } else if (text[0] == '[' || text[0] == '{') {
    int64_t line = 0;
    absl::StatusOr<RowJson> parsed = ParseRowJson(text, line);
    if (!parsed.ok()) {
      return BadData(name,
                     " is a string that does not hold JSON. Write it with json.dumps(), not str()");
    }
    value = *std::move(parsed);
  }
  return absl::OkStatus();
}

}  // namespace zerod
