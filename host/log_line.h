// A line of a daemon's log.

#ifndef ZEROD_HOST_LOG_LINE_H_
#define ZEROD_HOST_LOG_LINE_H_

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/one_line.h"

namespace zerod {

// With a space after it.
inline std::string LogTime() {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3S%Ez ", absl::Now(), absl::LocalTimeZone());
}

// The time, `text` on one line, and a line break.
inline std::string LogLine(std::string_view text) {
  return absl::StrCat(LogTime(), OneLine(text), "\n");
}

}  // namespace zerod

#endif  // ZEROD_HOST_LOG_LINE_H_
