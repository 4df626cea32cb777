// Holds a config's values to the table of keys.

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/config_keys.h"
#include "core/config_values.h"

namespace zerod {
namespace {

using Fate = ConfigKey::Fate;
using Kind = JsonLeaf::Kind;
using Type = ConfigKey::Type;

constexpr std::string_view kZero = "zero_optimization.";

// What a wildcard entry covers, or the entry's own path.
std::string_view Stem(const ConfigKey& key) {
  return key.path.ends_with(".*") ? key.path.substr(0, key.path.size() - 2) : key.path;
}

std::string_view LastName(std::string_view path) { return path.substr(path.rfind('.') + 1); }

// The first key inside `section`, or null if there is no such section.
const ConfigKey* FirstKeyUnder(std::string_view section) {
  for (const ConfigKey& key : ConfigKeys()) {
    if (IsUnder(key.path, section)) return &key;
  }
  return nullptr;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (c == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::optional<std::string> NearestKey(std::string_view path) {
  constexpr size_t kCostOfMoving = 2;
  constexpr size_t kMaxTyposInSection = 2;
  const std::string_view name = LastName(path);
  const std::string_view parent = LastName(path.substr(0, path.rfind('.')));
  std::optional<std::string> nearest;
  std::pair<size_t, size_t> best = {kCostOfMoving + name.size() / 3 + 1, 0};
  for (const ConfigKey& key : ConfigKeys()) {
    std::string candidate(key.path);
    size_t cost = EditDistance(path, candidate);
    if (key.path != Stem(key)) {
      candidate = absl::StrCat(Stem(key), ".", name);
      cost = EditDistance(parent, LastName(Stem(key)));
      if (parent == path || cost > kMaxTyposInSection) continue;
    } else if (name != "enabled") {  // Too many sections have one for it to be a clue.
      cost = std::min(cost, kCostOfMoving + EditDistance(name, LastName(key.path)));
    }
    if (const std::pair rank = {cost, EditDistance(path, candidate)}; rank < best) {
      best = rank;
      nearest = std::move(candidate);
    }
  }
  return nearest;
}

std::string UnknownKey(std::string_view path, const JsonLeaf& leaf) {
  if (const ConfigKey* inside = FirstKeyUnder(path)) {
    return absl::StrCat(DescribeValue(path, leaf), " must be an object, with keys such as ",
                        inside->path);
  }
  const std::optional<std::string> nearest = NearestKey(path);
  return absl::StrCat(
      "unknown config key ", path, ": ",
      nearest ? absl::StrCat("did you mean ", *nearest, "?") : "docs/config.md lists the keys");
}

// What the value must be, if it is not.
std::optional<std::string> Requirement(const ConfigKey& key, JsonLeaf& leaf) {
  const bool in_range = leaf.number >= key.min && leaf.number <= key.max;
  switch (key.type) {
    case Type::kBool:
      if (leaf.kind == Kind::kBool) return std::nullopt;
      return "true or false";
    case Type::kWhole:
      if (leaf.is_whole() && in_range) return std::nullopt;
      return absl::StrCat("a whole number from ", key.min, " to ", key.max);
    case Type::kNumber:
      if (leaf.kind == Kind::kNumber && in_range) return std::nullopt;
      return absl::StrCat("a number from ", key.min, " to ", key.max);
    case Type::kBetas:
      if (leaf.items.size() == 2 && std::ranges::all_of(leaf.items, [](const JsonLeaf& beta) {
            return beta.kind == Kind::kNumber && beta.number >= 0 && beta.number < 1;
          })) {
        return std::nullopt;
      }
      return "two numbers, each at least 0 and below 1, such as [0.9, 0.999]";
    case Type::kText:
      if (leaf.kind == Kind::kString) return std::nullopt;
      return "a string";
    case Type::kNames:
      if (leaf.kind == Kind::kString) {
        JsonLeaf list = JsonLeaf::Strings(
            absl::StrSplit(leaf.string, absl::ByAnyChar(", "), absl::SkipEmpty()));
        list.origin = leaf.origin;
        leaf = std::move(list);
      }
      if (!leaf.items.empty() &&
          std::ranges::none_of(leaf.items, &std::string::empty, &JsonLeaf::string)) {
        return std::nullopt;
      }
      return R"(a list of names, such as ["q_proj", "v_proj"])";
    case Type::kChoice:
      break;
  }
  for (const std::string_view choice : absl::StrSplit(key.choices, ", ")) {
    if (absl::EqualsIgnoreCase(leaf.string, choice)) {
      leaf.string = choice;
      leaf.text = JsonLeaf::String(choice).text;
      return std::nullopt;
    }
  }
  return absl::StrCat("one of ", key.choices);
}

bool IsOff(const ConfigKey& key, const JsonLeaf& leaf) {
  return leaf.text == key.off || (leaf.is_whole() && absl::StrCat(leaf.whole()) == key.off);
}

// The parameters of an optimizer or a scheduler that zerod lacks are not worth a line each.
bool BelongsToUnknownType(const FlatJson& values, std::string_view path) {
  for (const std::string_view section : {"optimizer", "scheduler"}) {
    if (!IsUnder(path, absl::StrCat(section, ".params"))) continue;
    const std::string type_path = absl::StrCat(section, ".type");
    if (const JsonLeaf* type = FindLeaf(values, type_path)) {
      JsonLeaf copy = *type;
      return Requirement(*FindKey(type_path), copy).has_value();
    }
  }
  return false;
}

void AddOnce(std::vector<std::string>& list, std::string_view item) {
  if (std::ranges::find(list, item) == list.end()) list.emplace_back(item);
}

std::pair<std::string, JsonLeaf> Rename(const std::string& path, const JsonLeaf& leaf) {
  if (path == "bfloat16" || IsUnder(path, "bfloat16")) {
    return {absl::StrCat("bf16", path.substr(std::string_view("bfloat16").size())), leaf};
  }
  if (path == "zero_optimization" && leaf.kind == Kind::kBool) {
    return {absl::StrCat(kZero, "stage"), JsonLeaf::Whole(leaf.is_true() ? 1 : 0)};
  }
  if (!path.starts_with(kZero)) return {path, leaf};
  const std::string name = path.substr(kZero.size());
  if ((name == "cpu_offload" || name == "cpu_offload_param") && leaf.kind == Kind::kBool) {
    return {absl::StrCat(kZero, name == "cpu_offload" ? "offload_optimizer" : "offload_param",
                         ".device"),
            JsonLeaf::String(leaf.is_true() ? "cpu" : "none")};
  }
  const std::string prefixed = absl::StrCat(kZero, "stage3_", name);
  return {FindKey(prefixed) != nullptr ? prefixed : path, leaf};
}

}  // namespace

std::string DescribeValue(std::string_view path, const JsonLeaf& leaf) {
  return absl::StrCat(path, " = ", leaf.text,
                      leaf.origin.empty() ? "" : absl::StrCat(" (from ", leaf.origin, ")"));
}

absl::StatusOr<FlatJson> RenameOldKeys(const FlatJson& values) {
  FlatJson renamed;
  for (const auto& [path, leaf] : values) {
    const auto [new_path, new_leaf] = Rename(path, leaf);
    const JsonLeaf* twin = new_path == path ? nullptr : FindLeaf(values, new_path);
    if (twin != nullptr && !twin->SameValue(new_leaf)) {
      return absl::InvalidArgumentError(absl::StrCat(DescribeValue(path, leaf), " contradicts ",
                                                     DescribeValue(new_path, *twin),
                                                     ": remove one"));
    }
    renamed.emplace(new_path, new_leaf);
  }
  return renamed;
}

absl::StatusOr<FlatJson> ReadConfigValues(std::string_view json) {
  const absl::StatusOr<FlatJson> values = FlattenJson(json);
  if (values.ok()) return RenameOldKeys(*values);
  return absl::InvalidArgumentError(absl::StrCat("the config ", values.status().message()));
}

absl::StatusOr<std::vector<std::string>> CheckConfigValues(FlatJson& values) {
  std::erase_if(values, [](const auto& entry) {
    const auto& [path, leaf] = entry;
    if (leaf.kind == Kind::kNull && FindKey(path) != nullptr) return true;
    return (leaf.kind == Kind::kNull || leaf.kind == Kind::kObject) &&
           FirstKeyUnder(path) != nullptr;
  });
  std::vector<std::string> faults;
  std::vector<std::string> no_effect;
  for (auto& [path, leaf] : values) {
    if (BelongsToUnknownType(values, path)) continue;
    const ConfigKey* key = FindKey(path);
    // A leading underscore is how people comment a key out of JSON.
    if (path.starts_with('_') || absl::StrContains(path, "._")) {
      AddOnce(no_effect, path);
    } else if (key == nullptr) {
      AddOnce(faults, UnknownKey(path, leaf));
    } else if (key->fate == Fate::kNoEffect) {
      AddOnce(no_effect, Stem(*key));
    } else if (key->fate == Fate::kRefused) {
      if (IsOff(*key, leaf)) continue;
      AddOnce(faults,
              absl::StrCat(key->path == path ? DescribeValue(path, leaf) : Stem(*key),
                           " is not supported: ", key->reason, ". Remove it to train without it"));
    } else if (IsAuto(leaf)) {
      continue;
    } else if (const std::optional<std::string> requirement = Requirement(*key, leaf)) {
      AddOnce(faults, absl::StrCat(DescribeValue(path, leaf),
                                   key->type == Type::kChoice ? " is not supported: it" : "",
                                   " must be ", *requirement));
    }
  }
  if (!faults.empty()) return absl::InvalidArgumentError(absl::StrJoin(faults, "\n"));
  return no_effect;
}

}  // namespace zerod
