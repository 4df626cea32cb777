#include "data/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"

namespace zerod {
namespace {

struct Character {
  utf8proc_int32_t code_point = 0;
  utf8proc_ssize_t bytes = 0;  // Negative if it is not valid.
};

const utf8proc_uint8_t* Data(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

Character First(std::string_view text) {
  Character first;
  first.bytes = utf8proc_iterate(Data(text), std::ssize(text), &first.code_point);
  return first;
}

Character Last(std::string_view text) {
  return First(text.substr(PreviousCharacter(text, text.size())));
}

bool IsSpace(Character character) {
  const int c = character.code_point;
  const utf8proc_category_t category = utf8proc_category(c);
  return (c >= '\t' && c <= '\r') || c == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool IsWord(Character character) {
  const int c = character.code_point;
  const utf8proc_category_t category = utf8proc_category(c);
  const bool is_joiner = c == 0x200c || c == 0x200d;
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || is_joiner;
}

int CombiningClass(utf8proc_int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

// Not utf8proc_map(), which takes quadratic time to put a run of marks in order.
void AppendNormalized(std::string_view text, NormalForm form, std::string& out) {
  const bool compose = form == NormalForm::kNfc || form == NormalForm::kNfkc;
  const bool compatible = form == NormalForm::kNfkc || form == NormalForm::kNfkd;
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
      (compatible ? UTF8PROC_COMPAT : 0));
  std::vector<utf8proc_int32_t> points;
  points.reserve(text.size() + 1);
  for (size_t position = 0; position < text.size();) {
    utf8proc_int32_t parts[32];  // The longest decomposition has 18.
    int unused = 0;
    const utf8proc_ssize_t count = utf8proc_decompose_char(NextCharacter(text, position), parts,
                                                           std::ssize(parts), options, &unused);
    points.insert(points.end(), parts, parts + count);
  }
  for (auto run = points.begin(); run != points.end();) {
    run = std::find_if(run, points.end(), CombiningClass);
    const auto end = std::find_if_not(run, points.end(), CombiningClass);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, CombiningClass);
    run = end;
  }
  points.push_back(0);  // Room for the zero that ends the UTF-8, which is written in place.
  const utf8proc_ssize_t size = utf8proc_reencode(points.data(), std::ssize(points) - 1, options);
  out.append(reinterpret_cast<const char*>(points.data()), size);
}

}  // namespace

size_t ValidUtf8Length(std::string_view bytes) {
  size_t length = 0;
  while (length < bytes.size()) {
    const auto step = absl::ascii_isascii(bytes[length]) ? 1 : First(bytes.substr(length)).bytes;
    if (step <= 0) break;
    length += step;
  }
  return length;
}

void AppendUtf8(char32_t code_point, std::string& out) {
  utf8proc_uint8_t bytes[4];
  const utf8proc_ssize_t count = utf8proc_encode_char(code_point, bytes);
  out.append(reinterpret_cast<const char*>(bytes), count);
}

// An ASCII character combines with nothing before it, so only each run of other characters, and
// the one in front of it, can change.
std::string Normalize(std::string_view text, NormalForm form) {
  std::string out;
  out.reserve(text.size());
  while (true) {
    const auto* run = std::ranges::find_if_not(text, absl::ascii_isascii);
    if (run == text.end()) return std::move(out.append(text));
    const auto* end = std::find_if(run, text.end(), absl::ascii_isascii);
    if (run != text.begin()) --run;
    out.append(text.begin(), run);
    AppendNormalized({run, end}, form, out);
    text = {end, text.end()};
  }
}

size_t LeadingSpace(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && IsSpace(First(rest))) rest.remove_prefix(First(rest).bytes);
  return text.size() - rest.size();
}

size_t TrailingSpace(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && IsSpace(Last(rest))) rest.remove_suffix(Last(rest).bytes);
  return text.size() - rest.size();
}

bool StartsWithWordCharacter(std::string_view text) { return !text.empty() && IsWord(First(text)); }

bool EndsWithWordCharacter(std::string_view text) { return !text.empty() && IsWord(Last(text)); }

}  // namespace zerod
