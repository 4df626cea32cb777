// Holds a config's values to the table of keys.

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/config/config_keys.h"
#include "core/config/config_names.h"
#include "core/config/config_values.h"
#include "core/config/relaxed_json.h"
#include "core/json_limits.h"

namespace zerod {
namespace {

using Fate = ConfigKey::Fate;
using Kind = JsonLeaf::Kind;
using Type = ConfigKey::Type;

constexpr int kMaxGuesses = 200;  // At what an unknown key means. Each goes through the table.

void Replace(JsonLeaf& leaf, JsonLeaf value) {
  value.origin = std::move(leaf.origin);
  leaf = std::move(value);
}

// DeepSpeed takes "1e-4" for a number and 1 or "true" for a flag, as YAML and templates leave them.
void Coerce(const ConfigKey& key, JsonLeaf& leaf) {
  bool flag = false;
  double number = 0;
  if (key.type == Type::kBool) {
    const std::string& text = leaf.kind == Kind::kString ? leaf.string : leaf.text;
    if (absl::SimpleAtob(text, &flag)) Replace(leaf, JsonLeaf::Bool(flag));
  } else if (key.type == Type::kBetas && leaf.items.size() == 2 &&
             leaf.items[0].kind == Kind::kString) {
    double second = 0;
    if (absl::SimpleAtod(leaf.items[0].string, &number) &&
        absl::SimpleAtod(leaf.items[1].string, &second)) {
      Replace(leaf, JsonLeaf::Pair(number, second));
    }
  } else if (leaf.kind != Kind::kString || key.type == Type::kText) {
    return;
  } else if (key.type == Type::kNames) {
    Replace(leaf, JsonLeaf::Strings(
                      absl::StrSplit(leaf.string, absl::ByAnyChar(", "), absl::SkipEmpty())));
  } else if (key.type == Type::kChoice) {
    for (const std::string_view choice : absl::StrSplit(key.choices, ", ")) {
      if (absl::EqualsIgnoreCase(leaf.string, choice)) Replace(leaf, JsonLeaf::String(choice));
    }
  } else if (absl::SimpleAtod(leaf.string, &number) && std::abs(number) <= 0x1p53) {
    Replace(leaf, JsonLeaf::Number(number));
  }
}

bool IsFraction(const JsonLeaf& leaf) {
  return leaf.kind == Kind::kNumber && leaf.number >= 0 && leaf.number < 1;
}

// What the value must be, if it is not.
std::optional<std::string> Requirement(const ConfigKey& key, const JsonLeaf& leaf) {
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
    case Type::kFraction:
      if (IsFraction(leaf)) return std::nullopt;
      return "a number that is at least 0 and below 1";
    case Type::kBetas:
      if (leaf.items.size() == 2 && std::ranges::all_of(leaf.items, IsFraction))
        return std::nullopt;
      return "two numbers, each at least 0 and below 1, such as [0.9, 0.999]";
    case Type::kText:
      if (leaf.kind == Kind::kString) return std::nullopt;
      return "a string";
    case Type::kNames:
      if (!leaf.items.empty() && std::ranges::none_of(leaf.items, [](const JsonLeaf& name) {
            return name.string.empty();
          })) {
        return std::nullopt;
      }
      return R"(a list of names, such as ["q_proj", "v_proj"])";
    case Type::kChoice:
      break;
  }
  for (const std::string_view choice : absl::StrSplit(key.choices, ", ")) {
    if (leaf.string == choice) return std::nullopt;
  }
  return absl::StrCat("one of ", key.choices);
}

// The choice that someone who wrote `wrong` is likely to mean; or else empty.
std::string_view LikelyChoice(const ConfigKey& key, std::string_view wrong) {
  // Words in the names that transformers and PyTorch give to the same things.
  static constexpr std::pair<std::string_view, std::string_view> kWords[] = {
      {"cos", "cosine"},
      {"stable", "wsd"},
      {"polynomial", "linear"},
      {"decay", "linear"},
      {"cycl", "OneCycle"}};
  for (const std::string_view choice : absl::StrSplit(key.choices, ", ")) {
    if (absl::StrContainsIgnoreCase(wrong, choice)) return choice;
  }
  for (const auto& [word, choice] : kWords) {
    if (absl::StrContainsIgnoreCase(wrong, word) && absl::StrContains(key.choices, choice))
      return choice;
  }
  return "";
}

std::string DescribeWrongValue(const ConfigKey& key, const JsonLeaf& leaf,
                               std::string_view requirement) {
  const std::string value = DescribeValue(key.path, leaf);
  if (key.type != Type::kChoice) return absl::StrCat(value, " must be ", requirement);
  const std::string_view likely = LikelyChoice(key, leaf.string);
  return absl::StrCat(value, " is not supported: it must be ", requirement, ". To train with the ",
                      likely.empty() ? "first" : "nearest", ", add --set ", key.path, "=",
                      likely.empty() ? key.choices.substr(0, key.choices.find(',')) : likely);
}

bool IsOff(const ConfigKey& key, const JsonLeaf& leaf) {
  return leaf.text == key.off || (leaf.is_whole() && absl::StrCat(leaf.whole()) == key.off);
}

// A leading underscore is how people comment a key out of JSON.
bool IsComment(std::string_view path) {
  return path.starts_with('_') || absl::StrContains(path, "._");
}

// As much of `path` as it takes to leave the known sections.
std::string_view UnknownPart(std::string_view path) {
  size_t end = path.find('.');
  while (end != std::string_view::npos && FirstKeyUnder(path.substr(0, end)) != nullptr) {
    end = path.find('.', end + 1);
  }
  return path.substr(0, end);
}

std::string DescribeUnknownKey(std::string_view path, std::string_view outcome, int& guesses) {
  const std::optional<std::string> nearest =
      ++guesses <= kMaxGuesses ? NearestKey(path) : std::nullopt;
  return absl::StrCat(
      "unknown config key ", nearest ? path : UnknownPart(path), outcome, ": ",
      nearest ? absl::StrCat("did you mean ", *nearest, "?") : "docs/config.md lists the keys");
}

void AddOnce(std::vector<std::string>& list, std::string_view item) {
  if (std::ranges::find(list, item) == list.end()) list.emplace_back(item);
}

struct Findings {
  std::vector<std::string> faults;
  std::vector<std::string> warnings;
  std::vector<std::string> no_effect;
  int guesses = 0;
};

void CheckUnknown(std::string_view path, const JsonLeaf& leaf, Findings& found) {
  const std::string_view outer = UnknownPart(path);
  if (const ConfigKey* inside = FirstKeyUnder(path)) {
    found.faults.push_back(absl::StrCat(DescribeValue(path, leaf),
                                        " must be an object, with keys such as ", inside->path));
  } else if (FindKey(outer) != nullptr) {
    AddOnce(found.faults, absl::StrCat(outer, " must be one value, and not an object"));
  } else if (leaf.origin.empty()) {
    AddOnce(found.warnings, DescribeUnknownKey(path, " is ignored", found.guesses));
  } else if (leaf.kind != Kind::kNull) {
    // A file may serve other programs too. What was typed for this run is a mistake.
    AddOnce(found.faults,
            DescribeUnknownKey(path, absl::StrCat(" in ", leaf.origin), found.guesses));
  }
}

// Returns whether the value stays.
bool Check(const std::string& path, JsonLeaf& leaf, Findings& found) {
  if (IsComment(path)) return false;
  const ConfigKey* key = FindKey(path);
  const bool is_section = FirstKeyUnder(path) != nullptr;
  if (leaf.kind == Kind::kNull && (key != nullptr || is_section)) return false;
  if (leaf.kind == Kind::kObject && is_section) return false;
  if (key == nullptr) {
    CheckUnknown(path, leaf, found);
    return false;
  }
  if (key->fate == Fate::kHonoured) {
    if (IsAuto(leaf)) return true;
    Coerce(*key, leaf);
    if (const std::optional<std::string> requirement = Requirement(*key, leaf)) {
      found.faults.push_back(DescribeWrongValue(*key, leaf, *requirement));
    }
    return true;
  }
  if (!key->off.empty()) {
    if (IsAuto(leaf)) return false;  // No flag switches it on.
    if (IsOff(*key, leaf)) return true;
  }
  if (key->fate == Fate::kRefused) {
    const std::string_view off = absl::StripSuffix(absl::StripPrefix(key->off, "\""), "\"");
    AddOnce(found.faults,
            absl::StrCat(key->path == path ? DescribeValue(path, leaf) : key->stem(),
                         " is not supported: ", key->note, ". To train without it, add --set ",
                         key->stem(), "=", off.empty() ? "null" : off));
  } else if (key->off.empty()) {
    AddOnce(found.no_effect, key->stem());
  } else {
    found.warnings.push_back(
        absl::StrCat(DescribeValue(path, leaf), " has no effect: ", key->note));
  }
  return true;
}

}  // namespace

std::string DescribeValue(std::string_view path, const JsonLeaf& leaf) {
  return absl::StrCat(path, " = ", leaf.text,
                      leaf.origin.empty() ? "" : absl::StrCat(" (from ", leaf.origin, ")"));
}

absl::StatusOr<FlatJson> ReadConfigValues(std::string_view json) {
  const absl::Status size = CheckSettingsSize(json);
  const absl::StatusOr<FlatJson> values = size.ok() ? FlattenJson(StrictJson(json)) : size;
  if (values.ok()) return RenameOldKeys(*values);
  return absl::InvalidArgumentError(absl::StrCat("the config ", values.status().message()));
}

absl::StatusOr<std::vector<std::string>> CheckConfigValues(FlatJson& values) {
  Findings found;
  for (auto entry = values.begin(); entry != values.end();) {
    entry = Check(entry->first, entry->second, found) ? std::next(entry) : values.erase(entry);
  }
  if (!found.faults.empty()) return absl::InvalidArgumentError(absl::StrJoin(found.faults, "\n"));
  if (!found.no_effect.empty()) {
    found.warnings.push_back(absl::StrCat("these config keys have no effect in zerod: ",
                                          absl::StrJoin(found.no_effect, ", ")));
  }
  return std::move(found.warnings);
}

}  // namespace zerod
