// The filters, tests, methods and functions that a template may use. One that is not here is an
// error when it is reached, by name.

#ifndef ZEROD_DATA_JINJA_BUILTINS_H_
#define ZEROD_DATA_JINJA_BUILTINS_H_

#include <string_view>

#include "data/jinja/runtime.h"
#include "data/jinja/value.h"

namespace zerod::jinja {

Value ApplyFilter(Runtime& runtime, std::string_view name, const Value& input,
                  const Arguments& arguments);

// The part of ApplyFilter() for those that go through a list.
Value ApplyListFilter(Runtime& runtime, std::string_view name, const Value& input,
                      const Arguments& arguments);

bool ApplyTest(std::string_view name, const Value& input, const Arguments& arguments);

using Method = Value (*)(const Value& self, const Arguments& arguments);
// Null if `owner` has none of that name.
Method FindMethod(const Value& owner, std::string_view name);
Value CallMethod(Method method, const Value& self, const Arguments& arguments);

// Undefined if there is none of that name.
Value FindGlobal(Runtime& runtime, std::string_view name);

}  // namespace zerod::jinja

#endif  // ZEROD_DATA_JINJA_BUILTINS_H_
