// Adam's two moments in 8 bits each.
//
// A magnitude is rounded to a *level*: an fp32 number's exponent and its first three bits after
// that. Each block of kBlock elements keeps each moment's highest level, its *top*, and an element
// keeps how far below that it is. So a moment is exactly a bf16 number, and packing it again
// changes nothing, which lets a checkpoint hold plain moments.
//
// The second moment moves by far less than a level in a step, so rounding to the nearest would
// freeze it. It is stochastic instead, and a function of the value and the step alone.

#ifndef ZEROD_ENGINE_KERNELS_PACKED_MOMENTS_H_
#define ZEROD_ENGINE_KERNELS_PACKED_MOMENTS_H_

#include <bit>
#include <cstdint>

namespace zerod::kernels {

inline constexpr int kLevelShift = 20;

constexpr int32_t LevelOf(float value, uint32_t salt) {
  const uint32_t size = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  uint32_t noise = (size ^ salt) * 0x9e3779b1;
  noise = (noise ^ (noise >> 15)) * 0x85ebca6b;
  const auto level = static_cast<int32_t>((size + (noise >> (32 - kLevelShift))) >> kLevelShift);
  return level < 0x7ff ? level : 0x7ff;  // A NaN stays one.
}

struct Levels {
  int32_t first = 0;
  int32_t second = 0;
};

constexpr uint32_t PackTops(Levels tops) { return tops.first | tops.second << 16; }

// The low byte is the first moment with its sign, and the high byte the second. 0 is zero. Out of
// range, the first becomes zero but the second its least, so no step grows by the loss.
constexpr uint16_t PackMoments(Levels levels, bool negative, Levels tops) {
  const int32_t first = 127 - (tops.first - levels.first);
  const int32_t second = 255 - (tops.second - levels.second);
  return (levels.first == 0 || first < 1 ? 0 : first | (negative ? 128 : 0)) |
         (levels.second == 0 ? 0
          : second < 1       ? 1
                             : second)
             << 8;
}

constexpr float FirstMoment(uint32_t code, uint32_t tops) {
  const uint32_t size = ((tops & 0xffff) - 127 + (code & 127)) << kLevelShift;
  return std::bit_cast<float>((code & 127) == 0 ? 0 : size | (code & 128) << 24);
}

constexpr float SecondMoment(uint32_t code, uint32_t tops) {
  return std::bit_cast<float>(code >> 8 == 0 ? 0
                                             : ((tops >> 16) - 255 + (code >> 8)) << kLevelShift);
}

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_PACKED_MOMENTS_H_
