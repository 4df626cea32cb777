// Python's operators on a template's values.

#ifndef ZEROD_DATA_JINJA_OPERATORS_H_
#define ZEROD_DATA_JINJA_OPERATORS_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/jinja/runtime.h"
#include "data/jinja/value.h"

namespace zerod::jinja {

// `symbol` is one of + - * / // % ** ~.
Value Calculate(std::string_view symbol, const Value& left, const Value& right);
// `symbol` is one of == != < <= > >=, "in" and "not in".
bool Compare(std::string_view symbol, const Value& left, const Value& right);

// What is missing is undefined. As in Jinja, `a.b` prefers a method to a key, and `a['b']` a key.
// `name` must outlive the rendering.
Value GetAttribute(Runtime& runtime, const Value& owner, const std::string& name);
Value GetItem(Runtime& runtime, const Value& owner, const Value& key);
Value Slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

int64_t Length(const Value& value);
// A value whose items() are what a loop over `value` visits.
Value Iterable(const Value& value);
// A dict's (key, value) tuples.
std::vector<Value> Pairs(const Value& dict);

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_OPERATORS_H_
