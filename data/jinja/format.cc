#include "data/jinja/format.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "data/jinja/budget.h"
#include "data/jinja/python_text.h"
#include "data/tokenizer/unicode.h"

namespace zerod::jinja {
namespace {

using Kind = Value::Kind;

// The shortest digits that read back as the number.
std::string FloatText(double number) {
  if (std::isnan(number)) return "nan";
  const double size = std::abs(number);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  char digits[32];
  char* end = std::to_chars(std::begin(digits), std::end(digits), number,
                            fixed ? std::chars_format::fixed : std::chars_format::scientific)
                  .ptr;
  std::string text(digits, end);
  if (fixed && !absl::StrContains(text, '.')) text += ".0";
  return text;
}

// Appends the escape that Python and JSON have in common for `character`, if there is one.
bool AppendShortEscape(char32_t character, char quote, std::string& out) {
  if (character == '\\' || character == static_cast<char32_t>(quote)) {
    out += {'\\', static_cast<char>(character)};
    return true;
  }
  if (character != '\n' && character != '\r' && character != '\t') return false;
  out += character == '\n' ? "\\n" : (character == '\r' ? "\\r" : "\\t");
  return true;
}

void AppendPythonString(std::string_view text, std::string& out) {
  Charge(1 + text.size() / 8);
  const char quote = absl::StrContains(text, '\'') && !absl::StrContains(text, '"') ? '"' : '\'';
  out += quote;
  for (size_t position = 0; position < text.size();) {
    const uint32_t character = NextCharacter(text, position);
    if (AppendShortEscape(character, quote, out)) continue;
    if (IsPrintable(character)) {
      AppendUtf8(character, out);
    } else if (character < 0x100) {
      absl::StrAppendFormat(&out, "\\x%02x", character);
    } else {
      out += character < 0x10000 ? absl::StrFormat("\\u%04x", character)
                                 : absl::StrFormat("\\U%08x", character);
    }
  }
  out += quote;
}

void AppendRepr(const Value& value, std::string& out) {
  if (value.is_string()) {
    AppendPythonString(value.string(), out);
  } else if (value.is(Kind::kUndefined)) {
    out += "Undefined";
  } else {
    AppendText(value, out);
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, std::string& out) : style_(style), out_(out) {}

  void Write(const Value& value, int depth) {
    Charge(1);
    if (value.is_string()) {
      WriteString(value.string());
    } else if (value.is_list() || value.is(Kind::kDict)) {
      WriteContainer(value, depth);
    } else {
      out_ += ScalarText(value);
    }
  }

 private:
  static std::string ScalarText(const Value& value) {
    if (value.is(Kind::kNone)) return "null";
    if (value.is(Kind::kBool)) return value.IsTrue() ? "true" : "false";
    if (!value.is_number()) Fail(value.Describe(), " cannot be written as JSON");
    if (std::isnan(value.number())) return "NaN";
    if (std::isinf(value.number())) return value.number() > 0 ? "Infinity" : "-Infinity";
    return ToText(value);
  }

  void WriteString(std::string_view text) {
    out_ += '"';
    for (size_t position = 0; position < text.size();) {
      const size_t begin = position;
      const uint32_t character = NextCharacter(text, position);
      if (AppendShortEscape(character, '"', out_)) continue;
      if (character == '\b' || character == '\f') {
        out_ += character == '\b' ? "\\b" : "\\f";
      } else if (character >= ' ' && (character < 0x7f || !style_.ensure_ascii)) {
        out_ += text.substr(begin, position - begin);
      } else if (character < 0x10000) {
        absl::StrAppendFormat(&out_, "\\u%04x", character);
      } else {
        absl::StrAppendFormat(&out_, "\\u%04x\\u%04x", 0xd7c0 + (character >> 10),
                              0xdc00 + (character & 0x3ff));
      }
    }
    out_ += '"';
  }

  void WriteContainer(const Value& value, int depth) {
    const bool is_dict = value.is(Kind::kDict);
    std::vector<size_t> order(value.items().size());
    std::iota(order.begin(), order.end(), 0);
    if (is_dict && style_.sort_keys) {
      std::ranges::stable_sort(
          order, [&](size_t a, size_t b) { return Less(value.keys()[a], value.keys()[b]); });
    }
    out_ += is_dict ? '{' : '[';
    for (const size_t i : order) {
      if (i != order.front()) out_ += style_.item_separator;
      BreakLine(depth + 1);
      if (is_dict) {
        const Value& key = value.keys()[i];
        WriteString(key.is_string() ? key.string() : ScalarText(key));
        out_ += style_.key_separator;
      }
      Write(value.items()[i], depth + 1);
      CheckSize(out_.size());
    }
    if (!order.empty()) BreakLine(depth);
    out_ += is_dict ? '}' : ']';
  }

  void BreakLine(int depth) {
    if (!style_.indent.has_value()) return;
    CheckSize(out_.size() + style_.indent->size() * depth);
    out_ += '\n';
    for (int i = 0; i < depth; ++i) out_ += *style_.indent;
  }

  const JsonStyle& style_;
  std::string& out_;
};

const Value& FieldOf(std::string_view field, size_t index, const Arguments& arguments) {
  if ((field.empty() || absl::SimpleAtoi(field, &index)) && index < arguments.positional.size()) {
    return arguments.positional[index];
  }
  for (const auto& [name, value] : arguments.named) {
    if (SameText(name, field)) return value;
  }
  Fail("the field {", field, "} has no argument, or is not supported");
}

}  // namespace

void AppendText(const Value& value, std::string& out) {
  Charge(1);
  if (value.is_string()) {
    ChargeForBytes(value.weight());
    out += value.string();
  } else if (value.is(Kind::kNone)) {
    out += "None";
  } else if (value.is(Kind::kBool)) {
    out += value.IsTrue() ? "True" : "False";
  } else if (value.is_number()) {
    out += value.is(Kind::kInt) ? absl::StrCat(value.integer()) : FloatText(value.number());
  } else if (value.is_list() || value.is(Kind::kDict)) {
    const char* brackets = value.is(Kind::kList) ? "[]" : (value.is(Kind::kTuple) ? "()" : "{}");
    out += brackets[0];
    for (size_t i = 0; i < value.items().size(); ++i) {
      if (i > 0) out += ", ";
      if (value.is(Kind::kDict)) {
        AppendRepr(value.keys()[i], out);
        out += ": ";
      }
      AppendRepr(value.items()[i], out);
    }
    if (value.is(Kind::kTuple) && value.items().size() == 1) out += ',';
    out += brackets[1];
  } else if (!value.is(Kind::kUndefined)) {
    Fail(value.Describe(), " cannot be written as text");  // Python would write its address.
  }
  CheckSize(out.size());
}

std::string ToText(const Value& value) {
  std::string text;
  AppendText(value, text);
  return text;
}

std::string ToJson(const Value& value, const JsonStyle& style) {
  std::string text;
  JsonWriter(style, text).Write(value, 0);
  return text;
}

std::string FormatPercent(std::string_view pattern, const std::vector<Value>& values) {
  ChargeForBytes(pattern.size());
  std::string out;
  auto next = values.begin();
  for (size_t i = 0; i < pattern.size(); ++i) {
    const bool escapes = pattern[i] == '%';
    if (escapes) ++i;
    if (!escapes || pattern.substr(i).starts_with('%')) {
      out += pattern[i];
      continue;
    }
    if (next == values.end()) Fail("too few values for the format");
    const std::string_view type = pattern.substr(i, 1);
    if (type == "s") {
      AppendText(*next++, out);
    } else if (type == "r") {
      AppendRepr(*next++, out);
    } else if (type == "d") {
      absl::StrAppend(&out, (next++)->integer());
    } else {
      Fail("of the formats with %, only %s, %r and %d are supported");
    }
    CheckSize(out.size());
  }
  if (next != values.end()) Fail("too many values for the format");
  return out;
}

std::string FormatBraces(std::string_view pattern, const Arguments& arguments) {
  std::string out;
  size_t fields = 0;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view rest = pattern.substr(i);
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      out += pattern[i++];
    } else if (rest[0] == '{' || rest[0] == '}') {
      const size_t end = rest.find('}');
      if (end == 0 || end == std::string_view::npos) Fail("a brace in the format has no partner");
      AppendText(FieldOf(rest.substr(1, end - 1), fields, arguments), out);
      if (end == 1) ++fields;
      i += end;
    } else {
      out += rest[0];
    }
  }
  return out;
}

}  // namespace zerod::jinja
