// What the files that interpret a config's sections share.

#ifndef ZEROD_CORE_CONFIG_CONFIG_SECTION_H_
#define ZEROD_CORE_CONFIG_CONFIG_SECTION_H_

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "core/config/config.h"
#include "core/config/config_values.h"
#include "core/config/flat_json.h"

namespace zerod {

template <typename... Parts>
absl::Status InvalidConfig(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// The checked values under one path. Reading a missing one stores the default that it takes.
class ConfigSection {
 public:
  ConfigSection(FlatJson& values, std::string_view path) : values_(values), path_(path) {}

  const JsonLeaf* Find(std::string_view name) const { return FindLeaf(values_, Path(name)); }
  std::string Describe(std::string_view name) const {
    return DescribeValue(Path(name), *Find(name));
  }

  const JsonLeaf& Get(std::string_view name, const JsonLeaf& fallback) {
    read_.insert(Path(name));
    return values_.try_emplace(Path(name), fallback).first->second;
  }
  bool Flag(std::string_view name, bool fallback) {
    return Get(name, JsonLeaf::Bool(fallback)).is_true();
  }
  int64_t Whole(std::string_view name, int64_t fallback) {
    return Get(name, JsonLeaf::Whole(fallback)).whole();
  }
  double Number(std::string_view name, double fallback) {
    return Get(name, JsonLeaf::Number(fallback)).number;
  }
  std::string Choice(std::string_view name, std::string_view fallback) {
    return Get(name, JsonLeaf::String(fallback)).string;
  }

  // Removes the honoured keys that were not read, which belong to another type than `type`.
  void DropUnread(std::string_view type, std::vector<std::string>& warnings);

 private:
  std::string Path(std::string_view name) const { return absl::StrCat(path_, ".", name); }

  FlatJson& values_;
  std::string_view path_;
  std::set<std::string> read_;
};

// The optimizer comes first.
absl::Status ReadOptimizer(FlatJson& values, TrainConfig& config);
absl::Status ReadSchedule(FlatJson& values, TrainConfig& config);

}  // namespace zerod

#endif  // ZEROD_CORE_CONFIG_CONFIG_SECTION_H_
