// Stands in for CUDA's header of this name. See grid.h.

#ifndef ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_CUDA_FP16_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_CUDA_FP16_H_

inline namespace stand_ins {

struct __half {
  _Float16 value;
};

struct __half2 {
  __half x;
  __half y;
};

inline float __half2float(__half half) { return half.value; }

inline __half2 __floats2half2_rn(float x, float y) {
  return {{static_cast<_Float16>(x)}, {static_cast<_Float16>(y)}};
}

}  // namespace stand_ins

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_CUDA_FP16_H_
