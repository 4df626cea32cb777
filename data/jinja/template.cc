#include "data/jinja/template.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "data/jinja/error.h"
#include "data/jinja/evaluator.h"
#include "data/jinja/parser.h"
#include "data/tokenizer/unicode.h"

namespace zerod::jinja {
namespace {

absl::Status ToStatus(std::string_view name, const Error& error) {
  return absl::InvalidArgumentError(absl::StrCat(name, ", line ", error.line, ": ", error.message));
}

bool IsUnsupported(const Error& error) { return absl::StrContains(error.message, "not supported"); }

bool HasGenerationTag(const Block& block) {
  return std::ranges::any_of(block, [](const Statement& statement) {
    return statement.kind == Statement::Kind::kGeneration ||
           std::ranges::any_of(statement.blocks, HasGenerationTag);
  });
}

Value CheckedText(const std::string& text) {
  if (ValidUtf8Length(text) != text.size()) Fail("a string is not UTF-8");
  return Value::String(text);
}

Value Convert(const nlohmann::ordered_json& json, int& depth) {
  if (json.is_string()) return CheckedText(json.get_ref<const std::string&>());
  if (json.is_null()) return Value::None();
  if (json.is_boolean()) return Value::Bool(json.get<bool>());
  if (json.is_number_float()) return Value::Float(json.get<double>());
  if (json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
    Fail("a whole number needs more than 64 bits");
  }
  if (json.is_number()) return Value::Int(json.get<int64_t>());
  if (!json.is_structured()) Fail("a value is binary");
  const Nested nested(depth, kMaxNesting, 0);
  std::vector<Value> keys;
  std::vector<Value> items;
  for (auto entry = json.begin(); entry != json.end(); ++entry) {
    if (json.is_object()) keys.push_back(CheckedText(entry.key()));
    items.push_back(Convert(*entry, depth));
  }
  return json.is_object() ? Value::Dict(std::move(keys), std::move(items))
                          : Value::List(std::move(items));
}

}  // namespace

absl::StatusOr<Template> Template::Compile(std::string_view source, std::string name,
                                           Fallback fallback) {
  if (source.size() > kMaxSourceBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is larger than ", kMaxSourceBytes >> 20, " MiB"));
  }
  if (const size_t valid = ValidUtf8Length(source); valid != source.size()) {
    const int line = 1 + std::ranges::count(source.substr(0, valid), '\n');
    return ToStatus(name, {"the text is not UTF-8", line});
  }
  Template result;
  try {
    result.body_ = Parse(source);
  } catch (const Error& error) {
    result.uncompiled_ = ToStatus(name, error);
    if (!fallback || !IsUnsupported(error)) return result.uncompiled_;
  }
  result.name_ = std::move(name);
  result.fallback_ = std::move(fallback);
  result.has_generation_tag_ = result.uncompiled_.ok() ? HasGenerationTag(result.body_)
                                                       : absl::StrContains(source, "endgeneration");
  return result;
}

absl::StatusOr<Rendering> Template::Render(const Variables& variables) const {
  if (!uncompiled_.ok()) return fallback_(variables, uncompiled_.message());
  try {
    return Evaluator().Run(body_, variables);
  } catch (const Error& error) {
    absl::Status status = ToStatus(name_, error);
    if (fallback_ && IsUnsupported(error)) return fallback_(variables, status.message());
    return status;
  }
}

absl::StatusOr<Value> FromJson(const nlohmann::ordered_json& json) {
  try {
    int depth = 0;
    return Convert(json, depth);
  } catch (const Error& error) {
    return absl::InvalidArgumentError(error.message);
  }
}

}  // namespace zerod::jinja
