#include "data/splits.h"

#include <fnmatch.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "data/readers/bad_data.h"

namespace zerod {
namespace {

enum class Purpose { kOther, kTrain, kValidation, kTest };

constexpr std::string_view kDigitsAndSeparators = "0123456789-_. ";

Purpose PurposeOfWord(std::string_view word) {
  using enum Purpose;
  static constexpr std::pair<std::string_view, Purpose> kWords[] = {
      {"train", kTrain},      {"training", kTrain}, {"validation", kValidation},
      {"valid", kValidation}, {"val", kValidation}, {"dev", kValidation},
      {"test", kTest},        {"testing", kTest},   {"eval", kTest},
      {"evaluation", kTest}};
  for (const auto& [known, purpose] : kWords) {
    if (word == known) return purpose;
  }
  return kOther;
}

// The last word that has one decides.
Purpose PurposeOf(std::string_view name) {
  Purpose purpose = Purpose::kOther;
  for (const std::string_view word : absl::StrSplit(name, absl::ByAnyChar(kDigitsAndSeparators))) {
    if (PurposeOfWord(word) != Purpose::kOther) purpose = PurposeOfWord(word);
  }
  return purpose;
}

// NAME, of the hub's NAME-00000-of-00002; or else empty.
std::string_view NameOfShard(std::string_view file) {
  const size_t of = file.find("-of-");
  if (of == std::string_view::npos || of == 0) return "";
  const size_t dash = file.find_last_not_of("0123456789", of - 1);
  return dash != std::string_view::npos && file[dash] == '-' && of - dash > 5 ? file.substr(0, dash)
                                                                              : "";
}

// Without what tells the files of one split apart: "c4-train", of "c4-train.0007.json.gz".
std::string_view WithoutNumbering(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of(kDigitsAndSeparators), name.size()));
  for (const std::string_view word : absl::StrSplit(name, absl::ByAnyChar("-_. "))) {
    const std::string_view before = name.substr(0, word.data() - name.data());
    const bool ends = before.ends_with('.') || std::ranges::all_of(word, absl::ascii_isdigit);
    if (!ends || PurposeOf(before) == Purpose::kOther) continue;
    name = before;
    break;
  }
  return name.substr(0, name.find_last_not_of(kDigitsAndSeparators) + 1);
}

// The part of the path nearest to its end that names a split decides, as in
// "test_set/train-00001.parquet". The folders above it are the subset.
Split SplitByPath(const std::string& path) {
  const std::vector<std::string_view> parts = absl::StrSplit(path, '/');
  const auto at = [&parts](auto part, std::string_view name) {
    return Split{absl::StrJoin(parts.begin(), part, "/"), std::string(name)};
  };
  const std::string_view shard = NameOfShard(parts.back());
  if (PurposeOf(shard) != Purpose::kOther) return at(parts.end() - 1, shard);
  for (auto part = parts.end(); part != parts.begin();) {
    const Purpose purpose = PurposeOf(*--part);
    if (purpose == Purpose::kOther) continue;
    // All that is in "train/" is one split, whatever else its names say.
    const auto folder = std::find_if(parts.begin(), part, [purpose](std::string_view name) {
      return PurposeOfWord(name) == purpose;
    });
    return at(folder, WithoutNumbering(*folder));
  }
  return shard.empty() ? Split() : at(parts.end() - 1, shard);
}

std::string_view BareYaml(std::string_view value) {
  value.remove_prefix(std::min(value.find_first_not_of(" \"'["), value.size()));
  return value.substr(0, value.find_last_not_of(" \"']") + 1);
}

std::string FullName(const Split& split) {
  return split.subset.empty() ? split.name : absl::StrCat(split.subset, "/", split.name);
}

// With their subsets only if those differ.
std::string ListSplits(const std::set<Split>& splits) {
  constexpr size_t kMostListed = 24;
  std::vector<std::string> names;
  for (const Split& split : splits) {
    const bool one_subset = splits.begin()->subset == splits.rbegin()->subset;
    names.push_back(names.size() == kMostListed ? "..."
                    : one_subset                ? split.name
                                                : FullName(split));
    if (names.size() > kMostListed) break;
  }
  return absl::StrJoin(names, ", ");
}

std::set<Split> SplitsWhere(const std::set<Split>& splits, const auto& predicate) {
  std::set<Split> found;
  std::ranges::copy_if(splits, std::inserter(found, found.end()), predicate);
  return found;
}

absl::StatusOr<std::set<Split>> NamedSplits(const std::set<Split>& splits, std::string_view flag,
                                            const DataRequest& request) {
  std::set<Split> chosen;
  const std::string names = absl::AsciiStrToLower(request.split);
  for (const std::string_view name : absl::StrSplit(names, ',')) {
    std::set<Split> found =
        SplitsWhere(splits, [name](const Split& split) { return FullName(split) == name; });
    if (found.empty()) {
      found = SplitsWhere(splits, [name](const Split& split) { return split.name == name; });
    }
    if (found.size() != 1) {
      return BadData(flag, " ", name, ": ", request.data.native(), " has ",
                     splits.empty() ? "no splits" : "the splits " + ListSplits(splits),
                     splits.empty() ? "" : ". Name one of them");
    }
    chosen.merge(found);
  }
  return chosen;
}

}  // namespace

// It reads as much of YAML as the hub writes under `configs`.
SplitFinder::SplitFinder(std::string_view card) {
  const std::string header = absl::AsciiStrToLower(card.substr(0, card.find("\n---")));
  bool in_configs = false;
  Split split;
  for (std::string_view line : absl::StrSplit(header, '\n', absl::SkipWhitespace())) {
    if (absl::ascii_isalpha(line[0])) in_configs = line.starts_with("configs:");
    if (!in_configs) continue;
    line = absl::StripPrefix(absl::StripAsciiWhitespace(line), "- ");
    const size_t colon = line.find(':');
    const std::string_view key = colon == std::string_view::npos ? "path" : line.substr(0, colon);
    const std::string_view value = BareYaml(line.substr(colon + 1));
    if (key == "config_name") split = {value == "default" ? "" : std::string(value), "train"};
    if (key == "split") split.name = value;
    if ((key != "path" && key != "data_files") || split.name.empty()) continue;
    for (const std::string_view glob : absl::StrSplit(value, ',', absl::SkipWhitespace())) {
      listed_.push_back({std::string(absl::StripPrefix(BareYaml(glob), "./")), split});
    }
  }
}

Split SplitFinder::Of(const std::filesystem::path& file) const {
  const std::string path = absl::AsciiStrToLower(file.native());
  for (const auto& [glob, split] : listed_) {
    if (fnmatch(glob.c_str(), path.c_str(), 0) == 0) return split;
  }
  return SplitByPath(path);
}

absl::StatusOr<std::set<Split>> ChooseSplits(std::set<Split> splits, const DataRequest& request) {
  const bool has_loose_files = splits.erase(Split()) > 0;
  const std::string_view flag = request.held_out ? "--eval-split" : "--split";
  if (!request.split.empty()) return NamedSplits(splits, flag, request);

  const auto with = [&splits](Purpose purpose) {
    return SplitsWhere(splits, [purpose](const Split& s) { return PurposeOf(s.name) == purpose; });
  };
  const std::set<Split> train = with(Purpose::kTrain);
  std::set<Split> held_out = with(Purpose::kValidation);
  if (held_out.empty()) held_out = with(Purpose::kTest);
  std::set<Split> chosen = request.held_out ? held_out : train;
  // Files that are in no split are for training, unless the others have a split for each purpose.
  const bool takes_loose_files =
      has_loose_files && (held_out.empty() || (train.empty() && !request.held_out));
  if (chosen.empty())
    chosen = takes_loose_files && !held_out.empty() ? with(Purpose::kOther) : splits;
  // Nor is a subset chosen for the user because it alone has a split of that purpose.
  const bool has_subsets =
      !request.held_out && std::ranges::any_of(with(Purpose::kOther), [&](const Split& other) {
        return !chosen.empty() && other.subset != chosen.begin()->subset;
      });
  if (chosen.size() > 1 || has_subsets) {
    return BadData(request.data.native(), " has the splits ", ListSplits(splits),
                   ". Name one with ", flag, " NAME, or several to join with ", flag, " A,B");
  }
  if (takes_loose_files) chosen.emplace();
  return chosen;
}

}  // namespace zerod
