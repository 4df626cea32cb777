// Launching a grid, and sharing work and results among its threads.

#ifndef ZEROD_ENGINE_KERNELS_CUDA_THREADS_CUH_
#define ZEROD_ENGINE_KERNELS_CUDA_THREADS_CUH_

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/shard_layout.h"
#include "engine/kernels/cuda/backend.h"

namespace zerod::kernels::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;  // In a block, unless a kernel says otherwise.
// For a kernel whose blocks each end in an atomic: enough to fill a GPU.
inline constexpr int64_t kFewBlocks = 1024;

// A kernel's second launch bound, where it has one, keeps ptxas from spilling registers in order to
// fit one more block on a multiprocessor.

// The grid may have fewer than `blocks`.
template <int kSize = kThreads, typename... Parameters, typename... Arguments>
void Launch(const char* name, Queue queue, void (*kernel)(Parameters...), int64_t blocks,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min(blocks, queue.most_blocks)));
  config.blockDim = dim3(kSize);
  config.stream = queue.stream;
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or LibTorch's next launch would report it again.
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error) +
                           ", on launching zerod's " + name);
}

// A thread takes items first, first + step, and so on.
struct Share {
  int64_t first;
  int64_t step;
};

__device__ inline Share OfGrid() {
  return {int64_t{blockIdx.x} * kThreads + threadIdx.x, int64_t{gridDim.x} * kThreads};
}

struct Plus {
  __device__ float operator()(float left, float right) const { return left + right; }
};

struct Larger {
  __device__ float operator()(float left, float right) const { return fmaxf(left, right); }
  __device__ uint32_t operator()(uint32_t left, uint32_t right) const {
    return left > right ? left : right;
  }
};

template <typename V, int kCount, typename Combine>
__device__ void ReduceInWarp(V (&values)[kCount], int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (V& value : values) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
}

// Combines each of `values` over every `group` neighbouring threads, a power of two, and gives them
// all the same bits. The whole block must call it. With more than a warp, it is a barrier too.
template <typename V, int kCount, typename Combine>
__device__ void Reduce(V (&values)[kCount], int group, Combine combine) {
  ReduceInWarp(values, group < kWarp ? group : kWarp, combine);
  if (group <= kWarp) return;
  __shared__ V of_warps[kCount][kWarp];
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int warps = group / kWarp;
  __syncthreads();  // The last call's results have been read.
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (lane == 0) of_warps[i][warp] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = of_warps[i][(warp & -warps) + (lane & (warps - 1))];
  ReduceInWarp(values, warps, combine);
}

template <typename V, typename Combine>
__device__ V Reduced(V value, int group, Combine combine) {
  V values[] = {value};
  Reduce(values, group, combine);
  return values[0];
}

}  // namespace zerod::kernels::cuda

#endif  // ZEROD_ENGINE_KERNELS_CUDA_THREADS_CUH_
