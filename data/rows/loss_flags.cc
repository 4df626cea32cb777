#include "data/rows/loss_flags.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "core/status_macros.h"
#include "data/readers/bad_data.h"

namespace zerod {

std::optional<bool> AsZeroOrOne(const RowJson& value) {
  if (value.is_boolean()) return value.get<bool>();
  double number = -1;
  if (value.is_number()) number = value.get<double>();
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    if (bool truth = false; absl::SimpleAtob(text, &truth)) return truth;
    if (!absl::SimpleAtod(text, &number)) return std::nullopt;
  }
  return number == 0 || number == 1 ? std::optional(number == 1) : std::nullopt;
}

bool IsAboutTheLoss(std::string_view key) {
  const std::string name = absl::AsciiStrToLower(key);
  if (name == "attention_mask" || name == "special_tokens_mask") return false;
  return std::ranges::count(kLossFlags, name) > 0 || name.ends_with("mask") ||
         name.ends_with("masks") || name.ends_with("weights") || name.starts_with("loss_") ||
         name.starts_with("train_on") || name.starts_with("train_detail") ||
         name.starts_with("training_detail");
}

absl::Status ReadLossFlag(std::string_view key, const RowJson& value,
                          std::optional<bool>& trained) {
  const std::string name = absl::AsciiStrToLower(key);
  if (std::ranges::count(kLossFlags, name) == 0) {
    return BadData("'", Shortened(key),
                   "' seems to say what to train on, and zerod cannot honour it here. Put "
                   "\"train\": false on messages or their parts, or give input_ids with labels. If "
                   "it means something else, rename it");
  }
  if (HoldsNothing(value)) return absl::OkStatus();
  const std::optional<bool> flag = AsZeroOrOne(value);
  if (!flag) {
    return BadData("its ", key,
                   " must be 0 or 1, since zerod gives every target the same weight. If the key "
                   "means something else, rename it");
  }
  trained = trained.value_or(true) && *flag != (name == "masked");
  return absl::OkStatus();
}

absl::StatusOr<std::optional<bool>> TakeLossFlags(RowJson& object) {
  std::optional<bool> trained;
  for (auto entry = object.begin(); entry != object.end();) {
    if (entry->is_null() || !IsAboutTheLoss(entry.key())) {
      ++entry;
      continue;
    }
    ZEROD_RETURN_IF_ERROR(ReadLossFlag(entry.key(), *entry, trained));
    entry = object.erase(entry);
  }
  return trained;
}

}  // namespace zerod
