#include "core/config/flat_json.h"

#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/json_limits.h"
#include "core/status_macros.h"
#include "nlohmann/json.hpp"

namespace zerod {
namespace {

using Json = nlohmann::json;

std::string Dump(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

absl::Status GivenTwice(std::string_view key) {
  return absl::InvalidArgumentError(absl::StrCat("has the key ", key, " twice: remove one"));
}

absl::StatusOr<Json> ParseStrictly(std::string_view text) {
  ZEROD_RETURN_IF_ERROR(CheckSettingsSize(text));
  absl::Status status;
  int64_t values = 0;
  std::vector<std::set<std::string>> open_objects;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (!status.ok()) return false;
    const bool opens =
        event == Json::parse_event_t::object_start || event == Json::parse_event_t::array_start;
    if (opens && depth >= kMaxJsonDepth) status = NestedTooDeeply();
    if ((opens || event == Json::parse_event_t::value) && ++values > kMaxSettingsValues) {
      status = TooManyValues(kMaxSettingsValues);
    }
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key) {
      const auto& key = parsed.get_ref<const std::string&>();
      if (!open_objects.back().insert(key).second) status = GivenTwice(key);
    }
    return true;
  };
  try {
    Json json = Json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    ZEROD_RETURN_IF_ERROR(status);
    return json;
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.ID] message"
    return absl::InvalidArgumentError(
        absl::StrCat("is not valid JSON: ", what.substr(what.find(' ') + 1)));
  }
}

JsonLeaf ToLeaf(const Json& json) {
  if (json.is_boolean()) return JsonLeaf::Bool(json.get<bool>());
  if (json.is_string()) return JsonLeaf::String(json.get_ref<const std::string&>());
  JsonLeaf leaf{.text = Dump(json)};
  if (json.is_number()) {
    leaf.kind = JsonLeaf::Kind::kNumber;
    leaf.number = json.get<double>();
  } else if (json.is_array()) {
    leaf.kind = JsonLeaf::Kind::kList;
    for (const Json& item : json) leaf.items.push_back(ToLeaf(item));
  } else if (json.is_object()) {
    leaf.kind = JsonLeaf::Kind::kObject;
  }
  return leaf;
}

absl::Status AddLeaves(const Json& json, const std::string& path, FlatJson& values) {
  if (path.size() > kMaxSettingsKeyBytes) {
    return absl::InvalidArgumentError(absl::StrCat("has a key that, with its sections, is longer ",
                                                   "than the limit of ", kMaxSettingsKeyBytes,
                                                   " bytes"));
  }
  if (!json.is_object() || (json.empty() && !path.empty())) {
    return values.emplace(path, ToLeaf(json)).second ? absl::OkStatus() : GivenTwice(path);
  }
  for (const auto& [key, child] : json.get_ref<const Json::object_t&>()) {
    ZEROD_RETURN_IF_ERROR(
        AddLeaves(child, path.empty() ? key : absl::StrCat(path, ".", key), values));
  }
  return absl::OkStatus();
}

}  // namespace

JsonLeaf JsonLeaf::Bool(bool value) {
  return {.kind = Kind::kBool, .text = value ? "true" : "false"};
}

JsonLeaf JsonLeaf::Whole(int64_t value) {
  return {.kind = Kind::kNumber, .text = absl::StrCat(value), .number = static_cast<double>(value)};
}

JsonLeaf JsonLeaf::Number(double value) {
  std::array<char, 32> digits{};
  char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
  return {.kind = Kind::kNumber, .text = std::string(digits.data(), end), .number = value};
}

JsonLeaf JsonLeaf::String(std::string_view value) {
  return {.kind = Kind::kString, .text = Dump(value), .string = std::string(value)};
}

JsonLeaf JsonLeaf::Pair(double first, double second) {
  return ToLeaf(Json::array({first, second}));
}

JsonLeaf JsonLeaf::Strings(const std::vector<std::string>& values) { return ToLeaf(Json(values)); }

bool JsonLeaf::is_whole() const { return kind == Kind::kNumber && number == std::floor(number); }

int64_t JsonLeaf::whole() const {
  if (number >= 0x1p63) return std::numeric_limits<int64_t>::max();
  if (number <= -0x1p63) return std::numeric_limits<int64_t>::min();
  return static_cast<int64_t>(number);
}

bool JsonLeaf::SameValue(const JsonLeaf& other) const {
  return text == other.text ||
         (kind == Kind::kNumber && other.kind == Kind::kNumber && number == other.number);
}

absl::StatusOr<FlatJson> FlattenJson(std::string_view text, std::string_view root) {
  ZEROD_ASSIGN_OR_RETURN(const Json json, ParseStrictly(text));
  if (root.empty() && !json.is_object()) {
    return absl::InvalidArgumentError("must be a JSON object, in braces");
  }
  FlatJson values;
  ZEROD_RETURN_IF_ERROR(AddLeaves(json, std::string(root), values));
  return values;
}

std::string WriteJson(const FlatJson& values) {
  Json root = Json::object();
  for (const auto& [path, leaf] : values) {
    Json* node = &root;
    for (const std::string_view key : absl::StrSplit(path, '.')) {
      if (!node->is_object()) *node = Json::object();
      node = &(*node)[std::string(key)];
    }
    *node = Json::parse(leaf.text);
  }
  return Dump(root, 2);
}

const JsonLeaf* FindLeaf(const FlatJson& values, std::string_view path) {
  const auto found = values.find(path);
  return found == values.end() ? nullptr : &found->second;
}

bool IsUnder(std::string_view path, std::string_view section) {
  return path.size() > section.size() && path.starts_with(section) && path[section.size()] == '.';
}

bool HasSection(const FlatJson& values, std::string_view section) {
  const auto first = values.lower_bound(absl::StrCat(section, "."));
  return first != values.end() && IsUnder(first->first, section);
}

}  // namespace zerod
