#include "core/model/lora_layout.h"

#include <algorithm>
#include <functional>
#include <map>
#include <regex>
#include <set>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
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

absl::StatusOr<std::vector<LoraLayer>> ListLoraLayers(const ModelSpec& spec,
                                                      const LoraConfig& lora) {
  std::vector<LoraLayer> layers;
  if (lora.rank == 0) return layers;
  const bool is_gpt2 = spec.family == ModelSpec::Family::kGpt2;
  std::vector<std::string> names;
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const ParameterSpec& parameter : ListParameters(spec)) {
    const bool in_block = parameter.name.starts_with(is_gpt2 ? "transformer.h." : "model.layers.");
    if (!in_block || parameter.shape.size() != 2) continue;
    shapes[names.emplace_back(absl::StripSuffix(parameter.name, ".weight"))] = parameter.shape;
  }
  const std::vector<std::string> defaults =
      is_gpt2 ? std::vector<std::string>{"c_attn"} : std::vector<std::string>{"q_proj", "v_proj"};
  ZEROD_ASSIGN_OR_RETURN(
      names, MatchLoraTargets(names, lora.target_modules.empty() ? defaults : lora.target_modules));
  for (const std::string& name : names) {
    const std::vector<int64_t>& shape = shapes[name];  // GPT-2's are [in, out].
    layers.push_back({name,
                      {name + ".lora_A.weight", {lora.rank, shape[is_gpt2 ? 0 : 1]}},
                      {name + ".lora_B.weight", {shape[is_gpt2 ? 1 : 0], lora.rank}}});
  }
  return layers;
}

absl::StatusOr<int64_t> CountAdapterParameters(const ModelSpec& spec, const LoraConfig& lora) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<LoraLayer> layers, ListLoraLayers(spec, lora));
  int64_t count = 0;
  for (const LoraLayer& layer : layers) count += layer.a.numel() + layer.b.numel();
  return count;
}

}  // namespace zerod
