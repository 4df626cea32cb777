// Makes somebody else's text safe to log.

#ifndef ZEROD_CORE_ONE_LINE_H_
#define ZEROD_CORE_ONE_LINE_H_

#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"

namespace zerod {

// For a log: `text` with its control characters escaped, so that whoever wrote it can neither forge
// a line nor steer the reader's terminal.
inline std::string OneLine(std::string_view text) {
  std::string line;
  while (!text.empty()) {
    // U+0080 to U+009F.
    const bool c1 =
        text.size() > 1 && text[0] == '\xc2' && static_cast<unsigned char>(text[1]) < 0xa0;
    const std::string_view next = text.substr(0, c1 ? 2 : 1);
    line += c1 || absl::ascii_iscntrl(next[0]) ? absl::CHexEscape(next) : std::string(next);
    text.remove_prefix(next.size());
  }
  return line;
}

}  // namespace zerod

#endif  // ZEROD_CORE_ONE_LINE_H_
