// What may follow `is`, which Jinja calls a test.

#include <algorithm>
#include <utility>

#include "data/jinja/builtins.h"
#include "data/jinja/operators.h"
#include "data/jinja/python_text.h"

namespace zerod::jinja {
namespace {

using Kind = Value::Kind;

template <Kind kKind>
bool Is(const Value& value) {
  return value.is(kKind);
}

// To Python, what is undefined has a length and items too.
bool IsSequence(const Value& value) {
  return value.is_string() || value.is_list() || value.is(Kind::kDict) ||
         value.is(Kind::kUndefined);
}

bool HasCase(const Value& value, Case wanted, Case other) {
  return value.is_string() && ChangeCase(value.string(), wanted) == value.string() &&
         ChangeCase(value.string(), other) != value.string();
}

double Remainder(const Value& value, const Value& divisor) {
  return Calculate("%", value, divisor).number();
}

constexpr std::pair<std::string_view, bool (*)(const Value&)> kTests[] = {
    {"defined", [](const Value& value) { return !value.is(Kind::kUndefined); }},
    {"undefined", Is<Kind::kUndefined>},
    {"none", Is<Kind::kNone>},
    {"string", [](const Value& value) { return value.is_string(); }},
    {"mapping", Is<Kind::kDict>},
    {"sequence", IsSequence},
    {"iterable",
     [](const Value& value) { return IsSequence(value) || value.is(Kind::kGenerator); }},
    {"boolean", Is<Kind::kBool>},
    {"true", [](const Value& value) { return value.is(Kind::kBool) && value.IsTrue(); }},
    {"false", [](const Value& value) { return value.is(Kind::kBool) && !value.IsTrue(); }},
    {"number", [](const Value& value) { return value.is_number(); }},
    {"integer", Is<Kind::kInt>},
    {"float", Is<Kind::kFloat>},
    {"escaped", Is<Kind::kMarkup>},
    {"even", [](const Value& value) { return Remainder(value, Value::Int(2)) == 0; }},
    {"odd", [](const Value& value) { return Remainder(value, Value::Int(2)) == 1; }},
    {"lower", [](const Value& value) { return HasCase(value, Case::kLower, Case::kUpper); }},
    {"upper", [](const Value& value) { return HasCase(value, Case::kUpper, Case::kLower); }},
    {"callable", [](const Value& value) {
       return value.is(Kind::kUndefined) ||
              (value.is(Kind::kObject) && value.object().IsCallable());
     }}};

constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
    {"equalto", "=="}, {"eq", "=="},         {"ne", "!="}, {"in", "in"}, {"lessthan", "<"},
    {"lt", "<"},       {"greaterthan", ">"}, {"gt", ">"},  {"le", "<="}, {"ge", ">="}};

}  // namespace

bool ApplyTest(std::string_view name, const Value& input, const Arguments& arguments) {
  for (const auto& [known, test] : kTests) {
    if (known != name) continue;
    arguments.Bind();
    return test(input);
  }
  const auto other = [&]() -> const Value& {
    if (arguments.positional.size() != 1) Fail("the test '", name, "' takes one argument");
    return arguments.positional[0];
  };
  for (const auto& [known, symbol] : kComparisons) {
    if (known == name || symbol == name) return Compare(symbol, input, other());
  }
  if (name == "divisibleby") return Remainder(input, other()) == 0;
  if (name == "sameas") {
    if (other().weight() > 0) Fail("'sameas' is not supported for ", other().Describe());
    return input.kind() == other().kind() && input == other();
  }
  Fail("the test '", name, "' is not supported");
}

}  // namespace zerod::jinja
