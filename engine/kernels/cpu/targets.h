// The instruction sets that the loops are compiled for. Include it ahead of Highway.

#ifndef ZEROD_ENGINE_KERNELS_CPU_TARGETS_H_
#define ZEROD_ENGINE_KERNELS_CPU_TARGETS_H_

// SVE's vectors have no operators, so Arm uses NEON. The others would add build time and no speed.
#define HWY_DISABLED_TARGETS \
  (HWY_ALL_SVE | HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)

// Calls a function template with the type of an Element.
#define ZEROD_BY_TYPE(type, function, ...)                             \
  ((type) == Element::kFp32   ? function<float>(__VA_ARGS__)           \
   : (type) == Element::kBf16 ? function<hwy::bfloat16_t>(__VA_ARGS__) \
                              : function<hwy::float16_t>(__VA_ARGS__))

#endif  // ZEROD_ENGINE_KERNELS_CPU_TARGETS_H_
