#include "data/jinja/python_text.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_replace.h"
#include "data/jinja/budget.h"
#include "data/jinja/error.h"
#include "data/tokenizer/unicode.h"

namespace zerod::jinja {
namespace {

bool IsIn(std::string_view character, CharacterSet characters) {
  if (characters.has_value()) return FindFirst(*characters, character) != std::string_view::npos;
  size_t position = 0;
  return IsSpace(NextCharacter(character, position));
}

std::string_view FirstCharacter(std::string_view text) {
  size_t end = 0;
  NextCharacter(text, end);
  return text.substr(0, end);
}

std::string_view LastCharacter(std::string_view text) {
  return text.substr(PreviousCharacter(text, text.size()));
}

std::string Reversed(std::string_view bytes) {
  ChargeForBytes(bytes.size());
  return {bytes.rbegin(), bytes.rend()};
}

void AddPart(std::string_view part, std::vector<std::string_view>& parts) {
  CheckSize(parts.size() * sizeof(std::string_view));
  Charge(1);
  parts.push_back(part);
}

bool IsLineEnd(char32_t c) {
  return (c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 ||
         c == 0x2029;
}

}  // namespace

bool IsSpace(char32_t character) {
  if (character < 0x80) {
    return (character >= '\t' && character <= '\r') || (character >= 0x1c && character <= ' ');
  }
  const utf8proc_category_t category = utf8proc_category(character);
  return character == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool IsPrintable(char32_t character) {
  const utf8proc_category_t category = utf8proc_category(character);
  return character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

size_t FindFirst(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  if (part.size() > text.size()) return std::string_view::npos;
  const void* found = memmem(text.data(), text.size(), part.data(), part.size());
  const size_t begin =
      found != nullptr ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
  ChargeForBytes(std::min(begin, text.size()) + part.size());
  return begin;
}

size_t FindLast(std::string_view text, std::string_view part) {
  const size_t from_end = FindFirst(Reversed(text), Reversed(part));
  return from_end == std::string_view::npos ? std::string_view::npos
                                            : text.size() - from_end - part.size();
}

int64_t CountCharacters(std::string_view text) {
  ChargeForBytes(text.size());
  return std::ssize(text) - std::ranges::count_if(text, IsContinuationByte);
}

std::string_view StripLeft(std::string_view text, CharacterSet characters) {
  while (!text.empty() && IsIn(FirstCharacter(text), characters)) {
    text.remove_prefix(FirstCharacter(text).size());
  }
  return text;
}

std::string_view StripRight(std::string_view text, CharacterSet characters) {
  while (!text.empty() && IsIn(LastCharacter(text), characters)) {
    text.remove_suffix(LastCharacter(text).size());
  }
  return text;
}

std::string_view Strip(std::string_view text, CharacterSet characters) {
  return StripLeft(StripRight(text, characters), characters);
}

std::vector<std::string_view> Split(std::string_view text, CharacterSet separator, int64_t limit) {
  if (separator == "") Fail("the separator is empty");
  std::vector<std::string_view> parts;
  if (separator.has_value()) {
    for (size_t end = FindFirst(text, *separator);
         end != std::string_view::npos && std::ssize(parts) != limit;
         end = FindFirst(text, *separator)) {
      AddPart(text.substr(0, end), parts);
      text.remove_prefix(end + separator->size());
    }
    parts.push_back(text);
    return parts;
  }
  for (text = StripLeft(text); !text.empty(); text = StripLeft(text)) {
    std::string_view rest = std::ssize(parts) == limit ? "" : text;
    while (!rest.empty() && !IsIn(FirstCharacter(rest), std::nullopt)) {
      rest.remove_prefix(FirstCharacter(rest).size());
    }
    AddPart(text.substr(0, text.size() - rest.size()), parts);
    text = rest;
  }
  return parts;
}

std::vector<std::string_view> SplitFromRight(std::string_view text, CharacterSet separator,
                                             int64_t limit) {
  if (separator == "") Fail("the separator is empty");
  std::vector<std::string_view> parts;
  if (separator.has_value()) {
    const std::string reversed = Reversed(text);
    for (const std::string_view part : Split(reversed, Reversed(*separator), limit)) {
      parts.push_back(
          text.substr(text.size() - (part.data() - reversed.data()) - part.size(), part.size()));
    }
    std::ranges::reverse(parts);
    return parts;
  }
  parts = Split(text, std::nullopt, -1);
  if (limit >= 0 && std::ssize(parts) > limit) {
    const auto last_joined = parts.end() - limit - 1;
    *last_joined = {text.begin(), last_joined->end()};
    parts.erase(parts.begin(), last_joined);
  }
  return parts;
}

std::vector<std::string_view> SplitLines(std::string_view text) {
  std::vector<std::string_view> lines;
  size_t begin = 0;
  for (size_t position = 0; position < text.size();) {
    const size_t end = position;
    if (!IsLineEnd(NextCharacter(text, position))) continue;
    if (text.substr(end).starts_with("\r\n")) ++position;
    AddPart(text.substr(begin, end - begin), lines);
    begin = position;
  }
  if (begin < text.size()) lines.push_back(text.substr(begin));
  return lines;
}

std::string Replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t limit) {
  std::string out;
  for (int64_t count = 0; count != limit; ++count) {
    if (from.empty() && count > 0 && text.empty()) break;
    // The empty string is found before each character, and after the last.
    const size_t begin =
        from.empty() && count > 0 ? FirstCharacter(text).size() : FindFirst(text, from);
    if (begin == std::string_view::npos) break;
    Charge(1);
    out.append(text.substr(0, begin)).append(to);
    CheckSize(out.size());
    text.remove_prefix(begin + from.size());
  }
  out += text;
  return out;
}

std::string ChangeCase(std::string_view text, Case wanted) {
  Charge(text.size() / 4);
  std::string out;
  bool begins_word = wanted != Case::kLower;
  for (size_t position = 0; position < text.size();) {
    const char32_t character = NextCharacter(text, position);
    if (begins_word && character == U'ß') {
      out += wanted == Case::kUpper || wanted == Case::kJinjaTitle ? "SS" : "Ss";
    } else {
      AppendUtf8(begins_word ? utf8proc_toupper(character) : utf8proc_tolower(character), out);
    }
    const utf8proc_category_t category = utf8proc_category(character);
    if (wanted == Case::kTitle) {
      begins_word = category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT;
    } else if (wanted == Case::kJinjaTitle) {
      begins_word = IsSpace(character) ||
                    std::u32string_view(U"-({[<").find(character) != std::string_view::npos;
    } else {
      begins_word = wanted == Case::kUpper;
    }
  }
  return out;
}

std::string EscapeHtml(std::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}});
}

}  // namespace zerod::jinja
