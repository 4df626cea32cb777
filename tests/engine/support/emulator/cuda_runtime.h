// Stands in for CUDA's header of this name. See grid.h.

#ifndef ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_CUDA_RUNTIME_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_CUDA_RUNTIME_H_

#include <math.h>

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <utility>

#include "tests/engine/support/emulator/grid.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static

// The C library has this name too.
#define __expf expf

struct CUstream_st;

// So that a program can link the real ones too.
inline namespace stand_ins {

inline const auto& threadIdx = zerod::emulator::place.thread;
inline const auto& blockIdx = zerod::emulator::place.block;
inline const auto& gridDim = zerod::emulator::place.blocks;

struct dim3 {
  unsigned x = 1;
};

struct float2 {
  float x;
  float y;
};

struct alignas(8) uint2 {
  uint32_t words[2];
};

struct alignas(16) uint4 {
  uint32_t words[4];
};

template <typename Vector>
void __stwb(Vector* to, Vector value) {
  *to = value;
}

enum cudaError_t { cudaSuccess };
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  CUstream_st* stream;
};

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  zerod::emulator::RunGrid(config->gridDim.x, config->blockDim.x, [&] { kernel(arguments...); });
  return cudaSuccess;
}

inline void __syncthreads(int site = __builtin_LINE()) { zerod::emulator::Barrier(site); }

// Of a whole warp.
template <typename V>
V __shfl_xor_sync(unsigned, V value, int distance, int site = __builtin_LINE()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(V));
  bits = zerod::emulator::Shuffle(bits, distance, site);
  std::memcpy(&value, &bits, sizeof(V));
  return value;
}

template <std::integral V>
V atomicAdd(V* word, V value) {
  return std::exchange(*word, *word + value);
}

template <std::integral V>
V atomicMax(V* word, V value) {
  return std::exchange(*word, std::max(*word, value));
}

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }
inline float __fdividef(float a, float b) { return a / b; }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

}  // namespace stand_ins

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_CUDA_RUNTIME_H_
