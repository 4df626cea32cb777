// A JSON document as a map from dotted paths to its leaves.

#ifndef ZEROD_CORE_CONFIG_FLAT_JSON_H_
#define ZEROD_CORE_CONFIG_FLAT_JSON_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace zerod {

struct JsonLeaf {
  // An object is a leaf only if it is empty, or in a list.
  enum class Kind { kNull, kBool, kNumber, kString, kList, kObject };

  static JsonLeaf Bool(bool value);
  static JsonLeaf Whole(int64_t value);
  static JsonLeaf Number(double value);
  static JsonLeaf String(std::string_view value);
  static JsonLeaf Pair(double first, double second);
  static JsonLeaf Strings(const std::vector<std::string>& values);

  bool is_true() const { return text == "true"; }
  // 5e8 and 3.0 are whole too.
  bool is_whole() const;
  // Saturates at the ends of the type's range.
  int64_t whole() const;
  bool SameValue(const JsonLeaf& other) const;

  Kind kind = Kind::kNull;
  std::string text = "null";  // As JSON.
  double number = 0;
  std::string string;
  std::vector<JsonLeaf> items;
  std::string origin;  // The flag that set it, for messages. Empty if it is from the document.
};

using FlatJson = std::map<std::string, JsonLeaf, std::less<>>;

// `text` may have comments. Its paths go under `root`; with no root, it must be an object. An
// error's message reads on from the document's name: "is not valid JSON: ...".
absl::StatusOr<FlatJson> FlattenJson(std::string_view text, std::string_view root = "");
std::string WriteJson(const FlatJson& values);

// Null if there is no leaf at `path`.
const JsonLeaf* FindLeaf(const FlatJson& values, std::string_view path);
// Whether `path` lies inside `section`, at any depth.
bool IsUnder(std::string_view path, std::string_view section);
bool HasSection(const FlatJson& values, std::string_view section);

}  // namespace zerod

#endif  // ZEROD_CORE_CONFIG_FLAT_JSON_H_
