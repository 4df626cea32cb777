// The keys by which a row, a message or a part says whether to train on it.

#ifndef ZEROD_DATA_ROWS_LOSS_FLAGS_H_
#define ZEROD_DATA_ROWS_LOSS_FLAGS_H_

#include <array>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "data/rows/row_json.h"

namespace zerod {

// Each is 1 for what is trained on, but for "masked".
inline constexpr std::array<std::string_view, 11> kLossFlags = {
    "weight",   "loss",      "loss_weight",    "loss_scale",    "loss_mask", "train",
    "training", "trainable", "step_loss_mask", "sample_weight", "masked"};

// 0 or 1, however a table or a person writes it. Nothing if it is any other value.
std::optional<bool> AsZeroOrOne(const RowJson& value);

// Whether `key` is one of kLossFlags, or else by its name a mask or a weight.
bool IsAboutTheLoss(std::string_view key);

// Adds what such a key says to `trained`, where 0 wins. Refuses what zerod cannot honour.
absl::Status ReadLossFlag(std::string_view key, const RowJson& value, std::optional<bool>& trained);

// Removes all such keys from `object`, and returns what they say.
absl::StatusOr<std::optional<bool>> TakeLossFlags(RowJson& object);

}  // namespace zerod

#endif  // ZEROD_DATA_ROWS_LOSS_FLAGS_H_
