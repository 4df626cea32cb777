// From a template's text to its statements.

#ifndef ZEROD_DATA_JINJA_PARSER_H_
#define ZEROD_DATA_JINJA_PARSER_H_

#include <string_view>

#include "data/jinja/syntax.h"

namespace zerod::jinja {

// Takes valid UTF-8.
Block Parse(std::string_view source);

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_PARSER_H_
