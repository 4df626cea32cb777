// The looser JSON that a config may be written in.

#ifndef ZEROD_CORE_CONFIG_RELAXED_JSON_H_
#define ZEROD_CORE_CONFIG_RELAXED_JSON_H_

#include <string>
#include <string_view>

namespace zerod {

// Rewrites as JSON what people type, and DeepSpeed's Hjson reader takes: comments, commas that
// trail or are missing at a line's end, single quotes or none, and Python's True, False and None.
// The text is UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Each value keeps its line, and
// each mistake is left for the parser to find.
std::string StrictJson(std::string_view text);

}  // namespace zerod

#endif  // ZEROD_CORE_CONFIG_RELAXED_JSON_H_
