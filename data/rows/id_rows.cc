#include "data/rows/id_rows.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "core/status_macros.h"
#include "data/readers/bad_data.h"
#include "data/token_cache.h"

namespace zerod {
namespace {

using Numbers = std::vector<int32_t>;

// Takes 7.0 and true as well, which is how data frames write ids and masks.
absl::StatusOr<Numbers> ToNumbers(std::string_view key, const RowJson& list) {
  if (!list.is_array()) {
    return BadData(key, " must be a list of whole numbers, but its type is ", list.type_name());
  }
  Numbers numbers;
  numbers.reserve(list.size());
  for (const RowJson& item : list) {
    if (item.is_boolean() && key == "attention_mask") {
      numbers.push_back(item.get<bool>() ? 1 : 0);
      continue;
    }
    if (!item.is_number()) {
      return BadData(key, "[", numbers.size(), "] must be a whole number, but its type is ",
                     item.type_name(), item.is_array() ? ". Write one row a line" : "");
    }
    const auto value = item.get<double>();
    if (value != std::floor(value) || std::fabs(value) >= 0x1p31) {
      return BadData(key, "[", numbers.size(), "] is ", value, ", not a whole number below 2^31");
    }
    numbers.push_back(static_cast<int32_t>(value));
  }
  return numbers;
}

// `list`, which must be as long as `fallback`; if it is null, `fallback`.
absl::StatusOr<Numbers> ParallelList(std::string_view key, const RowJson& list, Numbers fallback) {
  if (list.is_null()) return fallback;
  ZEROD_ASSIGN_OR_RETURN(Numbers numbers, ToNumbers(key, list));
  if (numbers.size() != fallback.size()) {
    return BadData(key, " has ", numbers.size(), " entries, but input_ids has ", fallback.size());
  }
  return numbers;
}

// Returns where the ones begin and end.
absl::StatusOr<std::pair<size_t, size_t>> UnmaskedRange(const Numbers& mask) {
  const auto begin = std::ranges::find_if(mask, [](int32_t bit) { return bit != 0; });
  const auto end = std::find_if(begin, mask.end(), [](int32_t bit) { return bit != 1; });
  if (begin == mask.end()) return BadData("attention_mask hides the whole row");
  if (std::any_of(end, mask.end(), [](int32_t bit) { return bit != 0; })) {
    return BadData(
        "attention_mask must be one run of ones, with zeros only for padding at either end. "
        "Write packed sequences as separate rows");
  }
  return std::pair<size_t, size_t>(begin - mask.begin(), end - mask.begin());
}

}  // namespace

absl::StatusOr<IdRow> ReadIdRow(const RowJson& id_list, const RowJson& label_list,
                                const RowJson& mask_list, int64_t vocab) {
  ZEROD_ASSIGN_OR_RETURN(const Numbers ids, ToNumbers("input_ids", id_list));
  if (ids.empty()) return BadData("input_ids is empty");
  const bool has_labels = !label_list.is_null();
  ZEROD_ASSIGN_OR_RETURN(const Numbers labels, ParallelList("labels", label_list, ids));
  ZEROD_ASSIGN_OR_RETURN(const Numbers mask,
                         ParallelList("attention_mask", mask_list, Numbers(ids.size(), 1)));
  ZEROD_ASSIGN_OR_RETURN(const auto range, UnmaskedRange(mask));

  IdRow row;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i < range.first || i >= range.second) {
      row.had_labelled_padding |= has_labels && labels[i] != kNoTarget;
      continue;
    }
    if (ids[i] < 0 || ids[i] >= vocab) {
      return BadData("input_ids[", i, "] is ", ids[i], ", outside the model's vocabulary of ",
                     vocab, ". Tokenize with the model's own tokenizer");
    }
    if (labels[i] != kNoTarget && (labels[i] < 0 || labels[i] >= vocab)) {
      return BadData("labels[", i, "] is ", labels[i], ", outside the model's vocabulary of ",
                     vocab, ". Use -100 for no target");
    }
    row.ids.push_back(ids[i]);
    row.labels.push_back(labels[i]);
  }
  return row;
}

}  // namespace zerod
