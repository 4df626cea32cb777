// Sizes, in elements, by which a rank cuts up its work, and which the memory plan counts on.

#ifndef ZEROD_CORE_CHUNK_SIZES_H_
#define ZEROD_CORE_CHUNK_SIZES_H_

#include <algorithm>
#include <bit>
#include <cstdint>

namespace zerod {

// An outsize bucket's shard is reduced a tile at a time, and a tile may always be this large.
inline constexpr int64_t kReductionTile = int64_t{1} << 22;

// A disk is read and written a tile at a time, through so many buffers of a tile in fp32.
inline constexpr int kDiskBuffers = 64;

// For a rank that owns so many elements. The buffers take at most a byte for each, unless it is
// tiny.
constexpr int64_t DiskTile(int64_t owned) {
  return std::clamp<int64_t>(
      static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(owned) / 256)), 1 << 12, 1 << 20);
}

// The logits that exist at one time, on the CPU.
inline constexpr int64_t kCpuLogitChunk = int64_t{1} << 24;

}  // namespace zerod

#endif  // ZEROD_CORE_CHUNK_SIZES_H_
