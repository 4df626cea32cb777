#include "core/lora_targets.h"

#include <algorithm>
#include <functional>
#include <regex>
#include <set>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

using Matcher = std::function<bool(const std::string& layer)>;

// The matcher recurses over the expression, with its repeats written out, and each look-ahead
// within another multiplies its time by a name's length.
absl::Status CheckExpressionLimits(std::string_view target) {
  constexpr double kMaxLength = 4000;
  constexpr int kMaxLookAheads = 3;
  auto length = static_cast<double>(target.size());
  int look_aheads = 0;
  for (size_t at = 0; at < target.size(); ++at) {
    const std::string_view rest = target.substr(at);
    if (rest.starts_with("(?=") || rest.starts_with("(?!")) ++look_aheads;
    if (rest[0] != '{') continue;
    double count = 0;
    double largest = 1;
    for (const char c : rest.substr(1)) {
      if (c != ',' && !absl::ascii_isdigit(c)) break;
      if (c == ',') ++largest;  // {2,} is written out three times.
      count = c == ',' ? 0 : 10 * count + (c - '0');
      largest = std::max(largest, count);
    }
    length *= largest;
  }
  if (length <= kMaxLength && look_aheads <= kMaxLookAheads) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "a LoRA target is too complex: it may have ", kMaxLookAheads, " look-aheads, and ",
      kMaxLength, " characters once they are multiplied by each count in braces"));
}

absl::StatusOr<Matcher> MatcherFor(const std::string& target) try {
  if (target == "all-linear") return Matcher([](const std::string&) { return true; });
  if (target.find_first_of("*+?|()[]{}^$\\") != std::string::npos) {
    ZEROD_RETURN_IF_ERROR(CheckExpressionLimits(target));
    // libstdc++'s flag for matching without backtracking, which can take exponential time.
    constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
    return Matcher([pattern = std::regex(target, kSyntax)](const std::string& layer) {
      return std::regex_match(layer, pattern);
    });
  }
  return Matcher([target](const std::string& layer) {
    return layer == target || layer.ends_with("." + target);
  });
} catch (const std::regex_error& error) {
  return absl::InvalidArgumentError(
      absl::StrCat("the LoRA target '", target, "' is not a regular expression: ", error.what()));
}

absl::Status NoMatch(const std::vector<std::string>& layers, std::string_view target) {
  std::set<std::string> kinds;
  for (const std::string& layer : layers) kinds.insert(layer.substr(layer.rfind('.') + 1));
  return absl::InvalidArgumentError(absl::StrCat(
      "the LoRA target '", target, "' matches no layer that zerod can adapt. ",
      kinds.empty() ? "The model has none"
                    : absl::StrCat("Choose from ", absl::StrJoin(kinds, ", "), " and all-linear")));
}

}  // namespace

absl::StatusOr<std::vector<std::string>> MatchLoraTargets(const std::vector<std::string>& layers,
                                                          const std::vector<std::string>& targets) {
  std::vector<Matcher> matchers;
  for (const std::string& target : targets) {
    ZEROD_ASSIGN_OR_RETURN(Matcher matcher, MatcherFor(target));
    if (std::ranges::none_of(layers, matcher)) return NoMatch(layers, target);
    matchers.push_back(std::move(matcher));
  }
  std::vector<std::string> matched = layers;
  std::erase_if(matched, [&](const std::string& layer) {
    return std::ranges::none_of(matchers, [&](const Matcher& matches) { return matches(layer); });
  });
  return matched;
}

}  // namespace zerod
