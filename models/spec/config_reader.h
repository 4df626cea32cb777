// The values of a model's config.json, by type and within limits.

#ifndef ZEROD_MODELS_SPEC_CONFIG_READER_H_
#define ZEROD_MODELS_SPEC_CONFIG_READER_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "core/config/flat_json.h"

namespace zerod {

// Far above any model, and low enough that no count of parameters overflows.
inline constexpr int64_t kMaxWidth = int64_t{1} << 22;
inline constexpr int64_t kMaxPositions = int64_t{1} << 31;
inline constexpr int64_t kMaxLayers = 4096;
inline constexpr double kMaxFloat = 1e38;

// Reads config.json. A null counts as missing. After a fault, which status() keeps, a read gives
// its fallback.
class ModelConfigReader {
 public:
  explicit ModelConfigReader(FlatJson values) : values_(std::move(values)) {}

  const absl::Status& status() const { return status_; }
  bool HasSection(std::string_view key) const { return zerod::HasSection(values_, key); }
  bool HasKey(std::string_view key) const { return values_.contains(key); }
  const JsonLeaf* Find(std::string_view key) const {
    const JsonLeaf* leaf = FindLeaf(values_, key);
    return leaf != nullptr && leaf->kind != JsonLeaf::Kind::kNull ? leaf : nullptr;
  }

  void Fail(std::string_view key, std::string_view problem) {
    const JsonLeaf* leaf = Find(key);
    status_.Update(absl::InvalidArgumentError(
        absl::StrCat("config.json: ", key, leaf != nullptr ? absl::StrCat(" = ", leaf->text) : "",
                     " ", problem)));
  }

  // For what is valid, and only not built in. That is Unimplemented.
  void Lack(std::string_view key, std::string_view why) {
    const bool is_first = status_.ok();
    Fail(key, absl::StrCat("is not supported: ", why));
    if (is_first) status_ = absl::UnimplementedError(status_.message());
  }

  int64_t Size(std::string_view key, int64_t fallback, int64_t max = kMaxWidth) {
    const JsonLeaf* leaf = Find(key);
    if (leaf == nullptr) return fallback;
    if (leaf->is_whole() && leaf->whole() >= 1 && leaf->whole() <= max) return leaf->whole();
    Fail(key, absl::StrCat("must be a whole number from 1 to ", max));
    return fallback;
  }

  double Number(std::string_view key, double fallback, double max = kMaxFloat) {
    const JsonLeaf* leaf = Find(key);
    if (leaf == nullptr) return fallback;
    if (leaf->kind == JsonLeaf::Kind::kNumber && leaf->number >= 0 && leaf->number <= max) {
      return leaf->number;
    }
    Fail(key, absl::StrCat("must be a number from 0 to ", max));
    return fallback;
  }

  // A number above 0, which must be there if there is no fallback.
  double Positive(std::string_view key, std::optional<double> fallback = std::nullopt) {
    if (!fallback && Find(key) == nullptr) Fail(key, "is missing");
    const double number = Number(key, fallback.value_or(1));
    if (number > 0) return number;
    Fail(key, "must be above 0");
    return 1;
  }

  double Dropout(std::string_view key, double fallback) {
    const double probability = Number(key, fallback, 1);
    if (probability == 1) Fail(key, "must be below 1");
    return probability;
  }

  bool Flag(std::string_view key, bool fallback) {
    const JsonLeaf* leaf = Find(key);
    if (leaf == nullptr) return fallback;
    if (leaf->kind != JsonLeaf::Kind::kBool) Fail(key, "must be true or false");
    return leaf->is_true();
  }

  // Of a list, the first. Here a null means that there is no such token.
  std::optional<int64_t> Token(std::string_view key, std::optional<int64_t> fallback) {
    const JsonLeaf* leaf = Find(key);
    if (leaf == nullptr) return HasKey(key) ? std::nullopt : fallback;
    if (leaf->kind == JsonLeaf::Kind::kList) {
      if (leaf->items.empty()) return std::nullopt;
      leaf = &leaf->items.front();
    }
    if (!leaf->is_whole()) Fail(key, "must be a token's number");
    return leaf->whole();
  }

 private:
  FlatJson values_;
  absl::Status status_;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_SPEC_CONFIG_READER_H_
