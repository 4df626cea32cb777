// The filters. Those that go through a list are in list_filters.cc.

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/numbers.h"
#include "data/jinja/budget.h"
#include "data/jinja/builtins.h"
#include "data/jinja/format.h"
#include "data/jinja/operators.h"
#include "data/jinja/python_text.h"

namespace zerod::jinja {
namespace {

using Kind = Value::Kind;

Value AsString(const Value& input) {
  return input.is_string() ? input : Value::String(ToText(input));
}

// A width, or the text itself.
std::string Indentation(const Value& width) {
  return width.is_string() ? width.string() : Calculate("*", Value::Text(" "), width).string();
}

template <Case kCase>
Value CaseFilter(const Value& input, const Arguments& arguments) {
  arguments.Bind();
  const Value text = AsString(input);
  return Value::String(ChangeCase(text.string(), kCase), text.kind());
}

Value Trim(const Value& input, const Arguments& arguments) {
  const auto [characters] = arguments.Bind("chars");
  const Value text = AsString(input);
  const std::string_view trimmed =
      characters.is_absent() ? Strip(text.string()) : Strip(text.string(), characters.string());
  return trimmed.size() == text.string().size() ? text
                                                : Value::String(std::string(trimmed), text.kind());
}

Value Default(const Value& input, const Arguments& arguments) {
  const auto [fallback, if_false] = arguments.Bind("default_value", "boolean");
  if (if_false.IsTrue() ? input.IsTrue() : !input.is(Kind::kUndefined)) return input;
  return arguments.positional.empty() && fallback.is(Kind::kUndefined) ? Value::Text("") : fallback;
}

// That of `transformers`, which is json.dumps() and, unlike Jinja's, escapes no HTML.
Value Json(const Value& input, const Arguments& arguments) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      arguments.Bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = ensure_ascii.IsTrue(), .sort_keys = sort_keys.IsTrue()};
  if (!indent.is_absent()) {
    style.indent = Indentation(indent);
    style.item_separator = ",";
  }
  if (!separators.is_absent()) {
    if (separators.items().size() != 2) Fail("tojson takes two separators");
    style.item_separator = separators.items()[0].string();
    style.key_separator = separators.items()[1].string();
  }
  return Value::String(ToJson(input, style));
}

Value Indent(const Value& input, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.Bind("width", "first", "blank");
  const std::string indentation = width.is_absent() ? "    " : Indentation(width);
  const std::string text = input.string() + "\n";
  std::string out = first.IsTrue() ? indentation : "";
  for (const std::string_view line : SplitLines(text)) {
    if (line.data() != text.data()) {
      out += '\n';
      if (blank.IsTrue() || !line.empty()) out += indentation;
    }
    out += line;
    CheckSize(out.size());
  }
  return Value::String(std::move(out), input.kind());
}

Value ToFloat(const Value& input, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind("default");
  if (input.is_number() || input.is(Kind::kUndefined)) return Value::Float(input.number());
  double number = 0;
  if (input.is_string() && absl::SimpleAtod(input.string(), &number)) return Value::Float(number);
  return fallback.is(Kind::kUndefined) ? Value::Float(0) : fallback;
}

Value ToInt(const Value& input, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind("default");
  if (input.is_integral()) return Value::Int(input.integer());
  int64_t whole = 0;
  if (input.is_string() && absl::SimpleAtoi(input.string(), &whole)) return Value::Int(whole);
  const Value number = ToFloat(input, {.positional = {Value::None()}});
  if (number.is(Kind::kNone) || std::isnan(number.number())) {
    return fallback.is(Kind::kUndefined) ? Value::Int(0) : fallback;
  }
  if (std::abs(number.number()) >= 0x1p63) Fail("a whole number needs more than 64 bits");
  return Value::Int(static_cast<int64_t>(number.number()));
}

Value Escape(const Value& input, const Arguments& /*arguments*/) {
  return input.is(Kind::kMarkup) ? input : Value::String(EscapeHtml(ToText(input)), Kind::kMarkup);
}

Value Count(const Value& input, const Arguments& /*arguments*/) {
  return Value::Int(Length(input));
}

constexpr std::pair<std::string_view, Method> kFilters[] = {
    {"trim", Trim},
    {"length", Count},
    {"count", Count},
    {"tojson", Json},
    {"default", Default},
    {"d", Default},
    {"string", [](const Value& input, const Arguments&) { return AsString(input); }},
    {"lower", CaseFilter<Case::kLower>},
    {"upper", CaseFilter<Case::kUpper>},
    {"capitalize", CaseFilter<Case::kCapitalized>},
    {"title", CaseFilter<Case::kJinjaTitle>},
    {"indent", Indent},
    {"int", ToInt},
    {"float", ToFloat},
    {"escape", Escape},
    {"e", Escape},
    {"safe", [](const Value& input,
                const Arguments&) { return Value::String(ToText(input), Kind::kMarkup); }},
    {"replace",
     [](const Value& input, const Arguments& arguments) {
       const auto [from, to, limit] = arguments.Bind("old", "new", "count");
       return Value::String(Replace(ToText(input), ToText(from), ToText(to),
                                    limit.is_absent() ? -1 : limit.integer()));
     }},
    {"format",
     [](const Value& input, const Arguments& arguments) {
       return Value::String(FormatPercent(ToText(input), arguments.positional));
     }},
    {"abs",
     [](const Value& input, const Arguments&) {
       return Calculate("*", input, Value::Int(input.number() < 0 ? -1 : 1));
     }},
    {"items", [](const Value& input, const Arguments&) {
       return Value::List(input.is(Kind::kUndefined) ? std::vector<Value>() : Pairs(input),
                          Kind::kGenerator);
     }}};

}  // namespace

Value ApplyFilter(Runtime& runtime, std::string_view name, const Value& input,
                  const Arguments& arguments) {
  const Nested nested(runtime.filter_depth(), kMaxCallDepth, 0);
  if (input.is_string()) ChargeForBytes(input.weight());
  for (const auto& [known, filter] : kFilters) {
    if (known == name) return filter(input, arguments);
  }
  return ApplyListFilter(runtime, name, input, arguments);
}

}  // namespace zerod::jinja
