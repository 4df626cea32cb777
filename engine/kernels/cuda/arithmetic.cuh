// The arithmetic that is shared with the CPU, on a GPU's numbers.

#ifndef ZEROD_ENGINE_KERNELS_CUDA_ARITHMETIC_CUH_
#define ZEROD_ENGINE_KERNELS_CUDA_ARITHMETIC_CUH_

#include <cuda_runtime.h>

#include "engine/kernels/fp8_scale.h"
#include "engine/kernels/sigmoid_unit.h"
#include "engine/kernels/update_rule.h"

namespace zerod::kernels::cuda {

// A float whose every operation rounds once, as on a CPU. nvcc fuses and approximates plain
// operators as its flags allow, and never these intrinsics.
struct Strict {
  float value;
};

__device__ inline Strict operator+(Strict a, Strict b) { return {__fadd_rn(a.value, b.value)}; }
__device__ inline Strict operator-(Strict a, Strict b) { return {__fsub_rn(a.value, b.value)}; }
__device__ inline Strict operator*(Strict a, Strict b) { return {__fmul_rn(a.value, b.value)}; }
__device__ inline Strict operator/(Strict a, Strict b) { return {__fdiv_rn(a.value, b.value)}; }
__device__ inline Strict Sqrt(Strict a) { return {__fsqrt_rn(a.value)}; }
__device__ inline Strict Sign(Strict a) { return {a.value == 0 ? 0.0f : copysignf(1.0f, a.value)}; }
__device__ inline Strict Min(Strict a, Strict b) { return {fminf(a.value, b.value)}; }
__device__ inline Strict Max(Strict a, Strict b) { return {fmaxf(a.value, b.value)}; }
__device__ inline Strict And(Strict a, Strict b) {
  return {__uint_as_float(__float_as_uint(a.value) & __float_as_uint(b.value))};
}

// The layers use plain floats.
__device__ inline float MulAdd(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline float NegMulAdd(float a, float b, float c) { return fmaf(-a, b, c); }
__device__ inline float Sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

template <typename V>
struct Splat {
  __device__ V operator()(float value) const { return V{value}; }
};

#define ZEROD_ARITHMETIC __device__ __forceinline__
#include "engine/kernels/arithmetic-inl.h"
#include "engine/kernels/fp8_arithmetic-inl.h"
#include "engine/kernels/layer_arithmetic-inl.h"
#undef ZEROD_ARITHMETIC

}  // namespace zerod::kernels::cuda

#endif  // ZEROD_ENGINE_KERNELS_CUDA_ARITHMETIC_CUH_
