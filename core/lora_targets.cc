#include "core/lora_targets.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <memory>
#include <set>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

absl::Status BadExpression(std::string_view target, std::string_view problem, int code) {
  constexpr size_t kShown = 200;
  PCRE2_UCHAR why[256] = {};
  pcre2_get_error_message(code, why, sizeof(why));
  return absl::InvalidArgumentError(absl::StrCat("the LoRA target '", target.substr(0, kShown),
                                                 "' ", problem, ": ",
                                                 reinterpret_cast<const char*>(why)));
}

// By PCRE2's matcher that never backtracks, so no expression takes exponential time.
absl::StatusOr<std::set<std::string>> MatchExpression(const std::vector<std::string>& layers,
                                                      const std::string& target) {
  constexpr uint32_t kMostLookArounds = 100'000;  // Evaluated for one name.
  constexpr size_t kMostStates = 4000;
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(target.data()), target.size(),
                    PCRE2_ANCHORED | PCRE2_NO_AUTO_POSSESS, &error, &offset, nullptr),
      pcre2_code_free);
  if (code == nullptr) return BadExpression(target, "is not a regular expression", error);
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> longest(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_match_limit(limits.get(), kMostLookArounds);
  std::vector<int> states(6 * kMostStates);

  std::set<std::string> matched;
  for (const std::string& layer : layers) {
    const int result =
        pcre2_dfa_match(code.get(), reinterpret_cast<PCRE2_SPTR>(layer.data()), layer.size(), 0, 0,
                        longest.get(), limits.get(), states.data(), states.size());
    if (result == PCRE2_ERROR_NOMATCH) continue;
    if (result < 0) return BadExpression(target, "is too complex", result);
    if (pcre2_get_ovector_pointer(longest.get())[1] == layer.size()) matched.insert(layer);
  }
  return matched;
}

absl::StatusOr<std::set<std::string>> MatchTarget(const std::vector<std::string>& layers,
                                                  const std::string& target) {
  if (target.find_first_of("*+?|()[]{}^$\\") != std::string::npos)
    return MatchExpression(layers, target);
  std::set<std::string> matched;
  for (const std::string& layer : layers) {
    if (target == "all-linear" || layer == target || layer.ends_with("." + target))
      matched.insert(layer);
  }
  return matched;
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
  std::set<std::string> chosen;
  for (const std::string& target : targets) {
    ZEROD_ASSIGN_OR_RETURN(std::set<std::string> matched, MatchTarget(layers, target));
    if (matched.empty()) return NoMatch(layers, target);
    chosen.merge(matched);
  }
  std::vector<std::string> in_order = layers;
  std::erase_if(in_order, [&](const std::string& layer) { return !chosen.contains(layer); });
  return in_order;
}

}  // namespace zerod
