// Packs: neighbouring elements of any floating type, which one instruction loads or stores.

#ifndef ZEROD_ENGINE_KERNELS_CUDA_PACKS_CUH_
#define ZEROD_ENGINE_KERNELS_CUDA_PACKS_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "engine/kernels/arrays.h"
#include "engine/kernels/cuda/threads.cuh"

namespace zerod::kernels::cuda {

inline constexpr int kPackBytes = 16;

template <typename T>
inline constexpr int kFullPack = kPackBytes / sizeof(T);

template <int N>
using Count = std::integral_constant<int, N>;

// Null is aligned.
template <typename... Pointers>
__host__ __device__ bool Aligned(const Pointers*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kPackBytes == 0;
}

// Calls `function` with a value of the type.
template <typename Function>
void ByType(Element type, const Function& function) {
  switch (type) {
    case Element::kFp32:
      return function(float{});
    case Element::kBf16:
      return function(__nv_bfloat16{});
    case Element::kFp16:
      return function(__half{});
  }
}

// For rows of `width`. It also passes a Count: a full pack's if all rows are of whole packs, or 1.
template <typename Function>
void ByTypeAndPack(Element type, int64_t width, bool aligned, const Function& function) {
  ByType(type, [&]<typename T>(T value) {
    if (aligned && width % kFullPack<T> == 0) return function(value, Count<kFullPack<T>>());
    function(value, Count<1>());
  });
}

__device__ inline float Widen(float value) { return value; }
__device__ inline float Widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ inline float Widen(__half value) { return __half2float(value); }

// One instruction rounds two.
__device__ inline float2 Narrow(float, float x, float y) { return {x, y}; }
__device__ inline __nv_bfloat162 Narrow(__nv_bfloat16, float x, float y) {
  return __floats2bfloat162_rn(x, y);
}
__device__ inline __half2 Narrow(__half, float x, float y) { return __floats2half2_rn(x, y); }

template <typename T, int N>
struct alignas(N * sizeof(T) < kPackBytes ? N * sizeof(T) : kPackBytes) Pack {
  __device__ float operator[](int i) const { return Widen(elements[i]); }

  T elements[N];
};

template <typename T, int N>
__device__ Pack<T, N> Load(const void* array, int64_t index) {
  return *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(array) + index);
}

// Zeros if it is not `wanted`.
template <typename T, int N>
__device__ Pack<T, N> LoadIf(bool wanted, const void* array, int64_t index) {
  Pack<T, N> pack{};
  if (wanted) pack = Load<T, N>(array, index);
  return pack;
}

// nvcc splits a plain assignment of a pack in some kernels, and never the intrinsic.
template <typename T, int N>
__device__ void StorePack(void* array, int64_t index, const Pack<T, N>& pack) {
  T* const to = static_cast<T*>(array) + index;
  if constexpr (sizeof(pack) < sizeof(uint2)) {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
  } else {
    using Vector = std::conditional_t<sizeof(pack) == sizeof(uint2), uint2, uint4>;
    Vector vectors[sizeof(pack) / sizeof(Vector)];
    memcpy(vectors, &pack, sizeof(pack));
#pragma unroll
    for (size_t i = 0; i < sizeof(pack) / sizeof(Vector); ++i) {
      __stwb(reinterpret_cast<Vector*>(to) + i, vectors[i]);
    }
  }
}

template <typename T, int N>
__device__ Pack<T, N> Rounded(const float (&values)[N]) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const auto pair = Narrow(T{}, values[i], values[(i + 1) % N]);
    pack.elements[i] = pair.x;
    if constexpr (N > 1) pack.elements[i + 1] = pair.y;
  }
  return pack;
}

template <typename T, int N>
__device__ void Store(void* array, int64_t index, const float (&values)[N]) {
  StorePack(array, index, Rounded<T>(values));
}

// Calls `function(Count, index)` for a thread's share of an array: packs of N, and then the tail's
// elements. An array that is not aligned is all tail.
template <int N, typename Function>
__device__ void ForPacks(int64_t numel, bool aligned, Share share, const Function& function) {
  const int64_t body = aligned ? numel / N * N : 0;
  for (int64_t i = share.first * N; i < body; i += share.step * N) function(Count<N>(), i);
#pragma unroll 1
  for (int64_t i = body + share.first; i < numel; i += share.step) function(Count<1>(), i);
}

inline int64_t BlocksFor(int64_t numel, int pack) {
  return DivideUp(numel, int64_t{kThreads} * pack);
}

}  // namespace zerod::kernels::cuda

#endif  // ZEROD_ENGINE_KERNELS_CUDA_PACKS_CUH_
