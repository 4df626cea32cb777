// FP8's limits and scaling, the same for every device.

#ifndef ZEROD_ENGINE_KERNELS_FP8_SCALE_H_
#define ZEROD_ENGINE_KERNELS_FP8_SCALE_H_

#include <cstdint>

namespace zerod::kernels {

// cuBLAS multiplies FP8 matrices whose rows are a multiple of this long.
inline constexpr int64_t kFp8Alignment = 16;

inline constexpr float kLargestE4m3 = 448;
inline constexpr float kLargestE5m2 = 57344;

// What takes `maximum` to the type's largest number, within reason.
constexpr float Fp8Scale(float maximum, bool e4m3) {
  const float scale = maximum > 0 ? (e4m3 ? kLargestE4m3 : kLargestE5m2) / maximum : 1;
  return scale < 0x1p100f ? scale : 0x1p100f;
}

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_FP8_SCALE_H_
