// How the kernels keep what they find: as integers, which threads may combine in any order with one
// result, and which start as zeros.

#ifndef ZEROD_ENGINE_KERNELS_FINDINGS_H_
#define ZEROD_ENGINE_KERNELS_FINDINGS_H_

#include <bit>
#include <cstdint>

namespace zerod::kernels {

// A fault is a positive number that is larger for an earlier place, so the maximum is the first.
inline constexpr int kSourceBits = 20;

constexpr int64_t FaultAt(int64_t index, int64_t source) {
  return INT64_MAX - ((index << kSourceBits) | source);
}

// A sum of floats' squares is a multiple of 2^-298, and a block's is below 2^263. It is kept as
// digits of 32 bits, each in a word of 64, so 2^32 blocks can be added with no carry. A last word
// counts the blocks that are not finite.
inline constexpr int kLowestSquareExponent = -298;
inline constexpr int kSquareDigits = 18;
inline constexpr int kSquareWords = kSquareDigits + 1;

// Adds a block's sum of squares to `words[0]`, `words[stride]` and so on.
constexpr void AddToSquareWords(double sum, uint64_t* words, int64_t stride) {
  const auto bits = std::bit_cast<uint64_t>(sum);
  const auto exponent = static_cast<int>(bits >> 52) & 0x7ff;
  if (exponent == 0) return;
  if (exponent == 0x7ff) {
    ++words[kSquareDigits * stride];
    return;
  }
  constexpr uint64_t kHiddenBit = uint64_t{1} << 52;
  uint64_t significand = (bits & (kHiddenBit - 1)) | kHiddenBit;
  int position = exponent - 1075 - kLowestSquareExponent;
  if (position < 0) {
    significand >>= -position;
    position = 0;
  }
  const int shift = position % 32;
  uint64_t* const word = words + position / 32 * stride;
  const uint64_t rest = significand >> (32 - shift);
  word[0] += static_cast<uint32_t>(significand << shift);
  word[stride] += static_cast<uint32_t>(rest);
  word[2 * stride] += rest >> 32;
}

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_FINDINGS_H_
