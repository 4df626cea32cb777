#include "data/rows/row_json.h"

#include <algorithm>
#include <string>
#include <utility>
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

// What the parser is given as null: NaN, or the long list that the row has under `key`.
struct Bypassed {
  std::string_view text;
  std::string_view key;
};

// The list of numbers that `text` begins with, if it is long.
std::string_view LongList(std::string_view text) {
  constexpr size_t kLongListBytes = size_t{1} << 20;
  const size_t end = text.find_first_of("]\"[{", 1);
  const bool is_long = end != std::string_view::npos && text[end] == ']' && end > kLongListBytes;
  return is_long ? text.substr(0, end + 1) : "";
}

absl::StatusOr<std::vector<Bypassed>> CheckLimits(std::string_view text) {
  const bool has_ids = text.starts_with('{') && absl::StrContains(text, R"("input_ids")");
  std::vector<Bypassed> bypassed;
  std::string_view last_string;
  std::vector<size_t> keys = {0};  // Of each open bracket.
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      const size_t begin = at + 1;
      at = EndOfString(text, at);
      last_string = text.substr(begin, at - begin);
    } else if (const std::string_view list =
                   c == '[' && has_ids && keys.size() == 2 ? LongList(text.substr(at)) : "";
               !list.empty() && !absl::StrContains(last_string, '\\')) {
      bypassed.push_back({list, last_string});
      at += list.size() - 1;
    } else if (c == '{' || c == '[') {
      if (keys.size() > kMaxRowDepth) {
        return BadData("the row is nested deeper than the limit of ", kMaxRowDepth, " levels");
      }
      keys.push_back(0);
    } else if ((c == '}' || c == ']') && keys.size() > 1) {
      keys.pop_back();
    } else if (c == ':' && ++keys.back() > kMaxRowKeys) {
      return BadData("an object has more than the limit of ", kMaxRowKeys,
                     " keys. Does it hold a whole table? ", kWriteRecords);
    } else if (text.substr(at).starts_with("NaN")) {
      bypassed.push_back({.text = text.substr(at, 3)});
    }
  }
  return bypassed;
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
  ZEROD_ASSIGN_OR_RETURN(const std::vector<Bypassed> bypassed, CheckLimits(text));
  std::string with_nulls;
  if (!bypassed.empty()) {
    size_t copied = 0;
    for (const auto& [value, key] : bypassed) {
      const size_t at = value.data() - text.data();
      with_nulls.append(text.substr(copied, at - copied)).append("null");
      copied = at + value.size();
    }
    text = with_nulls.append(text.substr(copied));
  }
  try {
    RowJson json = RowJson::parse(text.begin(), text.end());
    for (const auto& [value, key] : bypassed) {
      if (!key.empty()) json[std::string(key)] = value;
    }
    return json;
  } catch (const RowJson::parse_error& error) {
    const std::string_view before = text.substr(0, error.byte - 1);
    line += std::ranges::count(before, '\n');
    return BadData("not valid JSON, at column ", before.size() - before.rfind('\n'), ": ",
                   Cause(error.what()));
  } catch (const RowJson::out_of_range&) {
    return BadData("a number is too large");
  }
}

bool HoldsNothing(const RowJson& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

absl::Status NotJson(std::string_view name) {
  return BadData(name,
                 " is a string that does not hold JSON. Write it with json.dumps(), not str()");
}

absl::Status Unquote(std::string_view name, RowJson& value) {
  if (!value.is_string()) return absl::OkStatus();
  const std::string_view text = absl::StripAsciiWhitespace(value.get_ref<const std::string&>());
  if (text.empty()) {
    value = nullptr;
  } else if (text[0] == '[' || text[0] == '{') {
    int64_t line = 0;
    absl::StatusOr<RowJson> parsed = ParseRowJson(text, line);
    if (!parsed.ok()) return NotJson(name);
    value = *std::move(parsed);
  }
  return absl::OkStatus();
}

}  // namespace zerod
