#include "data/rows/id_rows.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"
#include "data/token_cache.h"

namespace zerod {
namespace {

using Numbers = std::vector<int32_t>;

// Takes 7.0 and true as well, which is how data frames write ids and masks.
absl::Status AddNumber(std::string_view key, const RowJson& item, Numbers& numbers) {
  if (item.is_boolean() && key != "input_ids" && key != "labels") {
    numbers.push_back(item.get<bool>() ? 1 : 0);
    return absl::OkStatus();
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
  return absl::OkStatus();
}

// Parses one item at a time, so that a long list takes little memory.
absl::StatusOr<Numbers> ParseNumbers(std::string_view key, std::string_view items) {
  Numbers numbers;
  if (absl::StripAsciiWhitespace(items).empty()) return numbers;
  numbers.reserve(std::ranges::count(items, ',') + 1);
  for (const std::string_view text : absl::StrSplit(items, ',')) {
    if (int32_t number = 0; absl::SimpleAtoi(text, &number)) {
      numbers.push_back(number);
      continue;
    }
    int64_t line = 0;
    const absl::StatusOr<RowJson> item = ParseRowJson(text, line);
    ZEROD_RETURN_IF_ERROR(item.ok() ? AddNumber(key, *item, numbers) : NotJson(key));
  }
  return numbers;
}

absl::StatusOr<Numbers> ToNumbers(std::string_view key, const RowJson& list) {
  if (list.is_string()) {
    std::string_view text = absl::StripAsciiWhitespace(list.get_ref<const std::string&>());
    if (absl::ConsumePrefix(&text, "[")) {
      if (!absl::ConsumeSuffix(&text, "]")) return NotJson(key);
      return ParseNumbers(key, text);
    }
  }
  if (!list.is_array()) {
    return BadData(key, " must be a list of whole numbers, but its type is ", list.type_name());
  }
  Numbers numbers;
  numbers.reserve(list.size());
  for (const RowJson& item : list) ZEROD_RETURN_IF_ERROR(AddNumber(key, item, numbers));
  return numbers;
}

// A list of `length` numbers. Empty if the row has none.
absl::StatusOr<Numbers> ParallelList(ColumnReader column, std::string_view key, size_t length) {
  const RowJson& list = column(key);
  if (list.is_null() || (list.is_string() &&
                         absl::StripAsciiWhitespace(list.get_ref<const std::string&>()).empty())) {
    return Numbers();
  }
  ZEROD_ASSIGN_OR_RETURN(Numbers numbers, ToNumbers(key, list));
  if (numbers.size() != length) {
    return BadData(key, " has ", numbers.size(), " entries, but input_ids has ", length);
  }
  return numbers;
}

// Returns where the ones begin and end.
absl::StatusOr<std::pair<size_t, size_t>> UnmaskedRange(ColumnReader column, size_t length) {
  ZEROD_ASSIGN_OR_RETURN(const Numbers mask, ParallelList(column, "attention_mask", length));
  if (mask.empty()) return std::pair<size_t, size_t>(0, length);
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

// `row` begins at the masks' entry `first`.
absl::Status ApplyMasks(ColumnReader column, size_t length, size_t first, IdRow& row) {
  for (const std::string_view key : kTargetMasks) {
    ZEROD_ASSIGN_OR_RETURN(const Numbers mask, ParallelList(column, key, length));
    if (mask.empty()) continue;
    if (std::ranges::any_of(mask, [](int32_t bit) { return bit != 0 && bit != 1; })) {
      return BadData(key, " must have only zeros and ones");
    }
    for (size_t i = 0; i < row.labels.size(); ++i) {
      if (mask[first + i] == 0) row.labels[i] = kNoTarget;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<IdRow> ReadIdRow(ColumnReader column, int64_t vocab, int64_t max_tokens) {
  ZEROD_ASSIGN_OR_RETURN(const Numbers ids, ToNumbers("input_ids", column("input_ids")));
  if (ids.empty()) return BadData("input_ids is empty");
  ZEROD_ASSIGN_OR_RETURN(const auto range, UnmaskedRange(column, ids.size()));
  ZEROD_ASSIGN_OR_RETURN(const Numbers own_labels, ParallelList(column, "labels", ids.size()));
  const Numbers& labels = own_labels.empty() ? ids : own_labels;

  IdRow row;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i < range.first || i >= range.second) {
      row.had_labelled_padding |= !own_labels.empty() && labels[i] != kNoTarget;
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
    row.was_cut = max_tokens > 0 && std::ssize(row.ids) == max_tokens;
    if (row.was_cut) continue;
    row.ids.push_back(ids[i]);
    row.labels.push_back(labels[i]);
  }
  ZEROD_RETURN_IF_ERROR(ApplyMasks(column, ids.size(), range.first, row));
  return row;
}

}  // namespace zerod
