#include "data/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "data/jinja/budget.h"
#include "data/jinja/builtins.h"
#include "data/jinja/format.h"
#include "data/jinja/python_text.h"
#include "data/tokenizer/unicode.h"

namespace zerod::jinja {
namespace {

using Kind = Value::Kind;

Value CalculateWhole(std::string_view symbol, int64_t left, int64_t right) {
  int64_t result = 1;
  bool overflows = false;
  if (symbol == "+") {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (symbol == "-") {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (symbol == "*") {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (symbol == "**") {
    // Only 0, 1 and -1 have powers above the 64th, and for them its parity is what counts.
    for (int64_t i = std::min(right, 64 + right % 2); i > 0 && !overflows; --i) {
      overflows = __builtin_mul_overflow(result, left, &result);
    }
  } else if (right == -1 && left == std::numeric_limits<int64_t>::min()) {
    overflows = true;
  } else {  // The quotient rounds down.
    const int64_t borrow = left % right != 0 && (left < 0) != (right < 0) ? 1 : 0;
    result = symbol == "//" ? left / right - borrow : left % right + borrow * right;
  }
  if (overflows) Fail("a whole number needs more than 64 bits");
  return Value::Int(result);
}

Value CalculateNumbers(std::string_view symbol, const Value& left, const Value& right) {
  const double a = left.number();
  const double b = right.number();
  if (b == 0 && (symbol[0] == '/' || symbol == "%")) Fail("division by zero");
  if (left.is_integral() && right.is_integral() && symbol != "/" && (symbol != "**" || b >= 0)) {
    return CalculateWhole(symbol, left.integer(), right.integer());
  }
  if (symbol == "+") return Value::Float(a + b);
  if (symbol == "-") return Value::Float(a - b);
  if (symbol == "*") return Value::Float(a * b);
  if (symbol == "/") return Value::Float(a / b);
  if (symbol == "**") return Value::Float(std::pow(a, b));
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return Value::Float(symbol == "%" ? remainder : std::round((a - remainder) / b));
}

Value AddStrings(const Value& left, const Value& right) {
  if (left.kind() == right.kind()) {
    return Value::String(absl::StrCat(left.string(), right.string()), left.kind());
  }
  // Markup escapes what is added to it, even though the template escapes nothing else.
  return Value::String(left.is(Kind::kMarkup) ? left.string() + EscapeHtml(right.string())
                                              : EscapeHtml(left.string()) + right.string(),
                       Kind::kMarkup);
}

Value Repeat(const Value& value, int64_t count) {
  if (value.weight() == 0) return value;
  count = std::clamp<int64_t>(count, 0, kMaxValueBytes + 1);
  CheckSize(value.weight() * count);
  if (value.is_string()) {
    std::string text;
    for (; count > 0; --count) text += value.string();
    return Value::String(std::move(text));
  }
  std::vector<Value> items;
  for (; count > 0; --count) items.insert(items.end(), value.items().begin(), value.items().end());
  return Value::List(std::move(items), value.kind());
}

bool Contains(const Value& container, const Value& item) {
  if (container.is_string()) {
    return FindFirst(container.string(), item.string()) != std::string_view::npos;
  }
  if (container.is(Kind::kDict)) return container.Find(item) != nullptr;
  const Value all = Iterable(container);
  return std::find(all.items().begin(), all.items().end(), item) != all.items().end();
}

// Where each character begins, and then the end.
std::vector<uint32_t> CharacterOffsets(std::string_view text) {
  std::vector<uint32_t> offsets;
  for (size_t i = 0; i < text.size(); ++i) {
    if (!IsContinuationByte(text[i])) offsets.push_back(i);
  }
  offsets.push_back(text.size());
  return offsets;
}

Value BindMethod(Runtime& runtime, Method method, const Value& owner) {
  return Value::Of(runtime.Make<Function>([method, owner](const Arguments& arguments) {
    return CallMethod(method, owner, arguments);
  }));
}

}  // namespace

Value Calculate(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~") {
    std::string text = ToText(left);
    AppendText(right, text);
    return Value::String(std::move(text));
  }
  if (left.is_number() && right.is_number()) return CalculateNumbers(symbol, left, right);
  if (symbol == "+" && left.is_string() && right.is_string()) return AddStrings(left, right);
  if (symbol == "+" && left.is_list() && left.kind() == right.kind()) {
    std::vector<Value> items = left.items();
    items.insert(items.end(), right.items().begin(), right.items().end());
    return Value::List(std::move(items), left.kind());
  }
  if (symbol == "*" && left.is_integral() != right.is_integral()) {
    const Value& repeated = left.is_integral() ? right : left;
    const Value& count = left.is_integral() ? left : right;
    if (repeated.is_string() || repeated.is_list()) return Repeat(repeated, count.integer());
  }
  if (symbol == "%" && left.is_string()) {
    return Value::String(
        FormatPercent(left.string(), right.is(Kind::kTuple) ? right.items() : std::vector{right}));
  }
  Fail("'", symbol, "' does not take ", left.Describe(), " and ", right.Describe());
}

bool Compare(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol.ends_with("in")) return Contains(right, left) == (symbol == "in");
  if (symbol == "==" || symbol == "!=") return (left == right) == (symbol == "==");
  return (symbol[0] == '<' ? Less(left, right) : Less(right, left)) ||
         (symbol.size() == 2 && left == right);
}

Value GetAttribute(Runtime& runtime, const Value& owner, const std::string& name) {
  if (owner.is(Kind::kUndefined)) Fail("cannot take '", name, "' from ", owner.Describe());
  if (const Method method = FindMethod(owner, name)) return BindMethod(runtime, method, owner);
  if (const Value* found = owner.Find(name)) return *found;
  Value value = owner.is(Kind::kObject) ? owner.object().Get(name) : Value();
  return value.is(Kind::kUndefined) ? Value::Undefined(name.c_str()) : value;
}

Value GetItem(Runtime& runtime, const Value& owner, const Value& key) {
  if (owner.is(Kind::kUndefined)) Fail("cannot take an item from ", owner.Describe());
  if (const Value* found = owner.Find(key)) return *found;
  if (key.is_string()) {
    if (owner.is(Kind::kObject)) return owner.object().Get(key.string());
    const Method method = FindMethod(owner, key.string());
    return method != nullptr ? BindMethod(runtime, method, owner) : Value();
  }
  if (!key.is_integral() || !(owner.is_list() || owner.is_string())) return {};
  const int64_t length = Length(owner);
  const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return {};
  if (owner.is_list()) return owner.items()[index];
  return Slice(owner, Value::Int(index), Value::Int(index + 1), Value::None());
}

Value Slice(const Value& owner, const Value& start, const Value& stop, const Value& step) {
  if (!owner.is_list() && !owner.is_string()) Fail(owner.Describe(), " cannot be sliced");
  const int64_t length = Length(owner);
  const int64_t stride =
      step.is(Kind::kNone) ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) Fail("a slice's step is zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto resolve = [&](const Value& bound, bool low_by_default) {
    if (bound.is(Kind::kNone)) return low_by_default ? lowest : lowest + length;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), lowest,
                      lowest + length);
  };
  const int64_t first = resolve(start, stride > 0);
  const int64_t end = resolve(stop, stride < 0);
  const auto is_inside = [&](int64_t i) { return stride > 0 ? i < end : i > end; };
  if (owner.is_list()) {
    std::vector<Value> items;
    for (int64_t i = first; is_inside(i); i += stride) items.push_back(owner.items()[i]);
    return Value::List(std::move(items), owner.kind());
  }
  const std::vector<uint32_t> offsets = CharacterOffsets(owner.string());
  std::string text;
  for (int64_t i = first; is_inside(i); i += stride) {
    text.append(owner.string(), offsets[i], offsets[i + 1] - offsets[i]);
  }
  return Value::String(std::move(text), owner.kind());
}

int64_t Length(const Value& value) {
  if (value.is(Kind::kUndefined)) return 0;
  if (value.is_string()) return CountCharacters(value.string());
  if (!value.is_list() && !value.is(Kind::kDict)) Fail(value.Describe(), " has no length");
  return std::ssize(value.items());
}

Value Iterable(const Value& value) {
  if (value.is_list() || value.is(Kind::kGenerator)) return value;
  if (value.is(Kind::kUndefined)) return Value::List({});
  if (value.is(Kind::kDict)) return Value::List(value.keys());
  if (!value.is_string()) Fail("cannot go through ", value.Describe());
  const std::string& text = value.string();
  CheckSize(text.size() * sizeof(Value));
  std::vector<Value> characters;
  for (size_t position = 0; position < text.size();) {
    const size_t begin = position;
    NextCharacter(text, position);
    characters.push_back(Value::String(text.substr(begin, position - begin)));
  }
  return Value::List(std::move(characters));
}

std::vector<Value> Pairs(const Value& dict) {
  std::vector<Value> pairs;
  pairs.reserve(dict.keys().size());
  for (size_t i = 0; i < dict.keys().size(); ++i) {
    pairs.push_back(Value::List({dict.keys()[i], dict.items()[i]}, Kind::kTuple));
  }
  return pairs;
}

}  // namespace zerod::jinja
