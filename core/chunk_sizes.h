// Sizes, in elements, by which a rank cuts up its work, and which the memory plan counts on.

#ifndef ZEROD_CORE_CHUNK_SIZES_H_
#define ZEROD_CORE_CHUNK_SIZES_H_

#include <cstdint>

namespace zerod {

// An outsize bucket's shard is reduced a tile at a time, and a tile may always be this large.
inline constexpr int64_t kReductionTile = int64_t{1} << 22;

// The logits that exist at one time, on the CPU.
inline constexpr int64_t kCpuLogitChunk = int64_t{1} << 24;

}  // namespace zerod

#endif  // ZEROD_CORE_CHUNK_SIZES_H_
