// One rank's part of a saved state, as the bytes of a safetensors file.

#ifndef ZEROD_STORAGE_CHECKPOINT_SHARD_H_
#define ZEROD_STORAGE_CHECKPOINT_SHARD_H_

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "storage/checkpoint/manifest.h"

namespace zerod {

// A run of a slot's elements, in flat order.
struct ShardPiece {
  std::string name;  // Not an alias.
  std::string slot;
  std::string dtype;
  int64_t offset = 0;           // In elements.
  std::span<const char> bytes;  // Must not change while it is written. May be empty.
  // In place of `bytes`, for what is not in memory: `read` gives so many, a part at a time.
  int64_t streamed_bytes = 0;
  std::function<absl::Status(int64_t first_byte, std::span<char> out)> read;

  int64_t size() const { return read ? streamed_bytes : std::ssize(bytes); }
};

// Gives `append` the file from its start, and returns what a manifest says of it.
absl::StatusOr<StoredShard> WriteShardBytes(
    int rank, std::span<const ShardPiece> pieces,
    absl::FunctionRef<absl::Status(std::string_view)> append);

}  // namespace zerod

#endif  // ZEROD_STORAGE_CHECKPOINT_SHARD_H_
