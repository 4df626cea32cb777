// What Python does to strings. They are valid UTF-8 here, and positions count characters.

#ifndef ZEROD_DATA_JINJA_PYTHON_TEXT_H_
#define ZEROD_DATA_JINJA_PYTHON_TEXT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace zerod::jinja {

bool IsSpace(char32_t character);
bool IsPrintable(char32_t character);
int64_t CountCharacters(std::string_view text);

// Where `part` begins, in bytes, or npos. They take linear time, as std::string's do not.
size_t FindFirst(std::string_view text, std::string_view part);
size_t FindLast(std::string_view text, std::string_view part);

// They remove any of `characters`, or else white space.
using CharacterSet = std::optional<std::string_view>;
std::string_view StripLeft(std::string_view text, CharacterSet characters = std::nullopt);
std::string_view StripRight(std::string_view text, CharacterSet characters = std::nullopt);
std::string_view Strip(std::string_view text, CharacterSet characters = std::nullopt);

// Without a separator they split at runs of white space. A negative limit is none.
std::vector<std::string_view> Split(std::string_view text, CharacterSet separator, int64_t limit);
std::vector<std::string_view> SplitFromRight(std::string_view text, CharacterSet separator,
                                             int64_t limit);
std::vector<std::string_view> SplitLines(std::string_view text);
std::string Replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t limit);

enum class Case {
  kLower,
  kUpper,
  kCapitalized,
  kTitle,       // As str.title(): a word begins after anything but a letter.
  kJinjaTitle,  // As the filter: it begins after a space, a hyphen or a bracket.
};
std::string ChangeCase(std::string_view text, Case wanted);

std::string EscapeHtml(std::string_view text);

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_PYTHON_TEXT_H_
