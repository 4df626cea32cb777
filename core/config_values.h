// The passes over a config's values that ParseConfig() and ResolveConfig() share.

#ifndef ZEROD_CORE_CONFIG_VALUES_H_
#define ZEROD_CORE_CONFIG_VALUES_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config.h"
#include "core/flat_json.h"

namespace zerod {

inline constexpr std::string_view kBatchKey = "train_batch_size";
inline constexpr std::string_view kMicroBatchKey = "train_micro_batch_size_per_gpu";
inline constexpr std::string_view kAccumulationKey = "gradient_accumulation_steps";

inline bool IsAuto(const JsonLeaf& leaf) { return leaf.string == "auto"; }

// "key = value", and the flag that it came from.
std::string DescribeValue(std::string_view path, const JsonLeaf& leaf);

// Gives keys that DeepSpeed knows under an older name their present one.
absl::StatusOr<FlatJson> RenameOldKeys(const FlatJson& values);

// Flattens a config, and renames its old keys.
absl::StatusOr<FlatJson> ReadConfigValues(std::string_view json);

// Holds each value to the table of keys, and names every fault, a line each. "auto" passes. Removes
// nulls and empty sections, and spells each choice as the table does. Returns the keys that have no
// effect.
absl::StatusOr<std::vector<std::string>> CheckConfigValues(FlatJson& values);

// From checked values, none of them "auto".
absl::StatusOr<BatchShape> ReadBatchShape(const FlatJson& values, int workers);

// The largest divisor of `n` that is at most `limit`, or 1.
int64_t LargestDivisor(int64_t n, int64_t limit);

// Checks and interprets `values`, and writes into them each default that it takes. They then mean
// the same on any number of workers.
absl::StatusOr<TrainConfig> InterpretConfig(FlatJson& values, int workers);

}  // namespace zerod

#endif  // ZEROD_CORE_CONFIG_VALUES_H_
