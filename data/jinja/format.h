// Values as text, exactly as Python writes them.

#ifndef ZEROD_DATA_JINJA_FORMAT_H_
#define ZEROD_DATA_JINJA_FORMAT_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/jinja/runtime.h"
#include "data/jinja/value.h"

namespace zerod::jinja {

// str(value). What is undefined is empty.
void AppendText(const Value& value, std::string& out);
std::string ToText(const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sort_keys = false;
};
std::string ToJson(const Value& value, const JsonStyle& style);

// `pattern % values`, with %s, %r, %d and %%.
std::string FormatPercent(std::string_view pattern, const std::vector<Value>& values);
// pattern.format(...), with {}, {0} and {name}.
std::string FormatBraces(std::string_view pattern, const Arguments& arguments);

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_FORMAT_H_
