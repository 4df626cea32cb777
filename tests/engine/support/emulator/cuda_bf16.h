// Stands in for CUDA's header of this name. See grid.h.

#ifndef ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_CUDA_BF16_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_CUDA_BF16_H_

#include <bit>
#include <cmath>
#include <cstdint>

inline namespace stand_ins {

struct __nv_bfloat16 {
  uint16_t bits;
};

struct __nv_bfloat162 {
  __nv_bfloat16 x;
  __nv_bfloat16 y;
};

inline float __bfloat162float(__nv_bfloat16 value) {
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
}

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  if (std::isnan(value)) return {0x7fff};
  const auto bits = std::bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {__float2bfloat16_rn(x), __float2bfloat16_rn(y)};
}

}  // namespace stand_ins

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_CUDA_BF16_H_
