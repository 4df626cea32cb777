// The passes over a config's values that ParseConfig() and ResolveConfig() share.

#ifndef ZEROD_CORE_CONFIG_CONFIG_VALUES_H_
#define ZEROD_CORE_CONFIG_CONFIG_VALUES_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "core/config/flat_json.h"

namespace zerod {

inline constexpr std::string_view kBatchKey = "train_batch_size";
inline constexpr std::string_view kMicroBatchKey = "train_micro_batch_size_per_gpu";
inline constexpr std::string_view kAccumulationKey = "gradient_accumulation_steps";
inline constexpr std::string_view kLrKey = "optimizer.params.lr";
inline constexpr std::string_view kQuantizeKey = "zerod.quantize";
inline constexpr std::string_view kStageKey = "zero_optimization.stage";
inline constexpr std::array<std::string_view, 3> kModelParallelKeys = {
    "sequence_parallel_size", "tensor_parallel.autotp_size", "tensor_parallel.tp.tp_size"};

inline bool IsAuto(const JsonLeaf& leaf) { return leaf.string == "auto"; }

// "key = value", and the flag that it came from.
std::string DescribeValue(std::string_view path, const JsonLeaf& leaf);

// Flattens a config, and renames its old keys.
absl::StatusOr<FlatJson> ReadConfigValues(std::string_view json);

// Holds each value to the table of keys, and names every fault, a line each. "auto" passes. Removes
// nulls, empty sections, comments and unknown keys, and spells each value plainly. Returns the
// warnings.
absl::StatusOr<std::vector<std::string>> CheckConfigValues(FlatJson& values);

// The scheduler's key that overrides the optimizer's learning rate, if it has one.
std::optional<std::string_view> SchedulersLrKey(const FlatJson& values);

// How many of `workers` would have rows of their own in DeepSpeed.
int64_t DataParallelSize(const FlatJson& values, int workers);

// From checked values, none of them "auto".
absl::StatusOr<BatchShape> ReadBatchShape(const FlatJson& values, int workers);

// The largest divisor of `n` that is at most `limit`, or 1.
int64_t LargestDivisor(int64_t n, int64_t limit);

// Checks and interprets `values`, and writes into them each default that it takes. They then mean
// the same on any number of workers.
absl::StatusOr<TrainConfig> InterpretConfig(FlatJson& values, int workers);

}  // namespace zerod

#endif  // ZEROD_CORE_CONFIG_CONFIG_VALUES_H_
