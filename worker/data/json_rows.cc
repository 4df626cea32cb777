#include "worker/data/json_rows.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "worker/data/token_cache.h"

namespace zerod {
namespace {

using Json = nlohmann::json;
using Numbers = std::vector<int32_t>;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Takes 7.0 and true as well, which is how data frames write ids and masks.
absl::StatusOr<Numbers> ToNumbers(std::string_view key, const Json& list) {
  if (!list.is_array()) {
    return Invalid(key, " must be a list of whole numbers, but its type is ", list.type_name());
  }
  Numbers numbers;
  numbers.reserve(list.size());
  for (const Json& item : list) {
    if (item.is_boolean() && key == "attention_mask") {
      numbers.push_back(item.get<bool>() ? 1 : 0);
      continue;
    }
    if (!item.is_number()) {
      return Invalid(key, "[", numbers.size(), "] must be a whole number, but its type is ",
                     item.type_name(), item.is_array() ? ". Write one row a line" : "");
    }
    const auto value = item.get<double>();
    if (value != std::floor(value) || std::fabs(value) >= 0x1p31) {
      return Invalid(key, "[", numbers.size(), "] is ", value, ", not a whole number below 2^31");
    }
    numbers.push_back(static_cast<int32_t>(value));
  }
  return numbers;
}

// The list under `key`, which must be as long as `fallback`; without one, `fallback`.
absl::StatusOr<Numbers> ParallelList(Json& object, const char* key, Numbers fallback) {
  if (object[key].is_null()) return fallback;
  ZEROD_ASSIGN_OR_RETURN(Numbers numbers, ToNumbers(key, object[key]));
  if (numbers.size() != fallback.size()) {
    return Invalid(key, " has ", numbers.size(), " entries, but input_ids has ", fallback.size());
  }
  return numbers;
}

// Returns where the ones begin and end.
absl::StatusOr<std::pair<size_t, size_t>> UnmaskedRange(const Numbers& mask) {
  const auto begin = std::ranges::find_if(mask, [](int32_t bit) { return bit != 0; });
  const auto end = std::find_if(begin, mask.end(), [](int32_t bit) { return bit != 1; });
  if (begin == mask.end()) return Invalid("attention_mask hides the whole row");
  if (std::any_of(end, mask.end(), [](int32_t bit) { return bit != 0; })) {
    return Invalid(
        "attention_mask must be one run of ones, with zeros only for padding at either end. "
        "Write packed sequences as separate rows");
  }
  return std::pair<size_t, size_t>(begin - mask.begin(), end - mask.begin());
}

}  // namespace

absl::StatusOr<JsonRow> ParseJsonRow(std::string_view line, int64_t vocab) {
  constexpr std::string_view kForm = R"(Each line must be one object, like {"input_ids": [1, 2]})";
  Json object;
  try {
    object = Json::parse(line);
  } catch (const Json::parse_error& error) {
    return Invalid("not valid JSON, at column ", error.byte, ". ", kForm);
  } catch (const Json::out_of_range&) {
    return Invalid("a number is too large");
  }
  if (!object.is_object()) return Invalid("a JSON ", object.type_name(), " is not a row. ", kForm);

  JsonRow row;
  for (const auto& [key, value] : object.items()) {
    if (key != "input_ids" && key != "labels" && key != "attention_mask") {
      row.unused_keys.push_back(key);
    }
  }
  if (!object.contains("input_ids")) {
    return Invalid("the row has no input_ids (other keys: ", absl::StrJoin(row.unused_keys, ", "),
                   "). Tokenize it first, or put its text in a .txt file");
  }
  ZEROD_ASSIGN_OR_RETURN(const Numbers ids, ToNumbers("input_ids", object["input_ids"]));
  if (ids.empty()) return Invalid("input_ids is empty");
  const bool has_labels = !object["labels"].is_null();
  ZEROD_ASSIGN_OR_RETURN(const Numbers labels, ParallelList(object, "labels", ids));
  ZEROD_ASSIGN_OR_RETURN(const Numbers mask,
                         ParallelList(object, "attention_mask", Numbers(ids.size(), 1)));
  ZEROD_ASSIGN_OR_RETURN(const auto range, UnmaskedRange(mask));

  for (size_t i = 0; i < ids.size(); ++i) {
    if (i < range.first || i >= range.second) {
      row.had_labelled_padding |= has_labels && labels[i] != kNoTarget;
      continue;
    }
    if (ids[i] < 0 || ids[i] >= vocab) {
      return Invalid("input_ids[", i, "] is ", ids[i], ", outside the model's vocabulary of ",
                     vocab, ". Tokenize with the model's own tokenizer");
    }
    if (labels[i] != kNoTarget && (labels[i] < 0 || labels[i] >= vocab)) {
      return Invalid("labels[", i, "] is ", labels[i], ", outside the model's vocabulary of ",
                     vocab, ". Use -100 for no target");
    }
    row.ids.push_back(ids[i]);
    row.labels.push_back(labels[i]);
  }
  return row;
}

}  // namespace zerod
