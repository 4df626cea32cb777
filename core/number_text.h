// Numbers as text, for messages and for files.

#ifndef ZEROD_CORE_NUMBER_TEXT_H_
#define ZEROD_CORE_NUMBER_TEXT_H_

#include <charconv>
#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace zerod {

// "1 step", "2 steps".
inline std::string Counted(int64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

// "950", "12.3k", "81.9M", "6.7G".
inline std::string ShortCount(int64_t count) {
  if (count < 1000) return absl::StrCat(count);
  double scaled = static_cast<double>(count) / 1000;
  std::string_view units = "kMGT";
  while (scaled >= 999.95 && units.size() > 1) {
    scaled /= 1000;
    units.remove_prefix(1);
  }
  return absl::StrFormat("%.1f%c", scaled, units[0]);
}

// The shortest text that reads back as the same double.
inline std::string ExactText(double value) {
  char buffer[32];
  return {buffer, std::to_chars(buffer, std::end(buffer), value).ptr};
}

}  // namespace zerod

#endif  // ZEROD_CORE_NUMBER_TEXT_H_
