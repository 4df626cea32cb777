// The kernels of a step's end. They give the CPU's bits.

#include "engine/kernels/cuda/arithmetic.cuh"
#include "engine/kernels/cuda/packs.cuh"
#include "engine/kernels/findings.h"

namespace zerod::kernels::cuda {
namespace {

// What CUDA's atomics take.
using Word = unsigned long long;

template <typename T>
__device__ int64_t FindFault(const SumArrays& arrays, int64_t begin, int count) {
#pragma unroll 1
  for (int64_t i = begin; i < begin + count; ++i) {
#pragma unroll 1
    for (int source = 0; source < arrays.count; ++source) {
      if (!isfinite(Load<T, 1>(arrays.sources[source], i)[0])) {
        return FaultAt(i, arrays.first_source + source);
      }
    }
  }
  return 0;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    AddInOrderKernel(const __grid_constant__ SumArrays arrays, bool aligned) {
  int64_t fault = 0;
  ForPacks<kFullPack<T>>(arrays.numel, aligned, OfGrid(), [&]<int N>(Count<N>, int64_t i) {
    const auto before = LoadIf<float, N>(!arrays.overwrite, arrays.sum, i);
    const auto first = Load<T, N>(arrays.sources[0], i);
    float sums[N];
#pragma unroll
    for (int k = 0; k < N; ++k) sums[k] = arrays.overwrite ? first[k] : before[k] + first[k];
#pragma unroll 4
    for (int source = 1; source < arrays.count; ++source) {
      const auto terms = Load<T, N>(arrays.sources[source], i);
#pragma unroll
      for (int k = 0; k < N; ++k) sums[k] += terms[k];
    }
    bool finite = true;
#pragma unroll
    for (const float sum : sums) finite &= isfinite(sum);
    // Before the store, since the sum may be a source.
    if (!finite && fault == 0 && arrays.fault != nullptr) fault = FindFault<T>(arrays, i, N);
    Store<float>(arrays.sum, i, sums);
  });
  // After an overflow nearly every thread has one, and few need queue for the atomic.
  if (fault != 0 && fault > *static_cast<volatile int64_t*>(arrays.fault)) {
    atomicMax(reinterpret_cast<Word*>(arrays.fault), static_cast<Word>(fault));
  }
}

// Of the CPU's eight partial sums of a block of elements, each of a pair of threads has four.
constexpr int kPairs = kThreads / 2;

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) AddSquaresKernel(SquareArrays arrays) {
  // A column for each pair. The odd stride keeps a row's readers in different banks.
  constexpr int kStride = kPairs + 1;
  __shared__ uint64_t words[kSquareWords * kStride];
  const int pair = threadIdx.x / 2;
  const int half = threadIdx.x % 2;
  if (half == 0) {
    for (int word = 0; word < kSquareWords; ++word) words[word * kStride + pair] = 0;
  }
  for (int64_t turn = blockIdx.x; turn * kPairs * kBlock < arrays.numel; turn += gridDim.x) {
    const int64_t begin = (turn * kPairs + pair) * kBlock;
    double parts[4] = {};
    if (begin < arrays.numel) {
#pragma unroll
      for (int i = 0; i < kBlock / 2; i += N) {
        const auto values = Load<T, N>(arrays.values, begin + half * 4 + (i / 4 * 8 + i % 4));
#pragma unroll
        for (int k = 0; k < N; ++k) {
          const double wide = values[k];
          double& part = parts[(i + k) % 4];
          part = fma(wide, wide, part);  // The product is exact, so fusing changes nothing.
        }
      }
    }
    const double own = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    const double sum = own + __shfl_xor_sync(~0u, own, 1);
    if (half == 0) AddToSquareWords(sum, words + pair, kStride);
  }
  __syncthreads();
  if (threadIdx.x >= kSquareWords) return;
  Word total = 0;
  for (int column = 0; column < kPairs; ++column) total += words[threadIdx.x * kStride + column];
  if (total != 0) atomicAdd(reinterpret_cast<Word*>(arrays.words) + threadIdx.x, total);
}

template <UpdateRule::Kind kKind, typename Gradient>
__global__ void __launch_bounds__(kThreads, 4)
    UpdateKernel(UpdateRule rule, UpdateArrays arrays, bool aligned) {
  constexpr bool kHasFirst = UpdateRule::HasFirst(kKind);
  constexpr bool kHasSecond = UpdateRule::HasSecond(kKind);
  ForPacks<kFullPack<float>>(arrays.numel, aligned, OfGrid(), [&]<int N>(Count<N>, int64_t i) {
    const auto gradients = Load<Gradient, N>(arrays.gradient, i);
    auto master = Load<float, N>(arrays.master, i);
    auto firsts = LoadIf<float, N>(kHasFirst, arrays.first, i);
    auto seconds = LoadIf<float, N>(kHasSecond, arrays.second, i);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      Strict weight{master[k]};
      Strict first{firsts[k]};
      Strict second{seconds[k]};
      UpdateElement<kKind>(rule, Splat<Strict>(), Strict{gradients[k]}, weight, first, second);
      master.elements[k] = weight.value;
      firsts.elements[k] = first.value;
      seconds.elements[k] = second.value;
    }
    Store<float>(arrays.master, i, master.elements);
    if (kHasFirst) Store<float>(arrays.first, i, firsts.elements);
    if (kHasSecond) Store<float>(arrays.second, i, seconds.elements);
    if (arrays.weights == nullptr) return;
    switch (arrays.weights_type) {
      case Element::kFp32:
        return Store<float>(arrays.weights, i, master.elements);
      case Element::kBf16:
        return Store<__nv_bfloat16>(arrays.weights, i, master.elements);
      case Element::kFp16:
        return Store<__half>(arrays.weights, i, master.elements);
    }
  });
}

}  // namespace

void CudaBackend::AddInOrder(const SumArrays& arrays) const {
  bool aligned = Aligned(arrays.sum);
  for (int source = 0; source < arrays.count; ++source) aligned &= Aligned(arrays.sources[source]);
  ByType(arrays.source_type, [&]<typename T>(T) {
    Launch("ordered sum", queue_, AddInOrderKernel<T>, BlocksFor(arrays.numel, kFullPack<T>),
           arrays, aligned);
  });
}

void CudaBackend::AddSquares(const SquareArrays& arrays) const {
  ByType(arrays.type, [&]<typename T>(T) {
    Launch("sum of squares", queue_,
           Aligned(arrays.values) ? AddSquaresKernel<T, 4> : AddSquaresKernel<T, 1>,
           std::min(DivideUp(arrays.numel, kPairs * kBlock), kFewBlocks), arrays);
  });
}

void CudaBackend::Update(const UpdateRule& rule, const UpdateArrays& arrays) const {
  const auto launch = [&](auto kernel) {
    Launch("update", queue_, kernel, BlocksFor(arrays.numel, kFullPack<float>), rule, arrays,
           Aligned(arrays.gradient, arrays.master, arrays.first, arrays.second, arrays.weights));
  };
  using Kind = UpdateRule::Kind;
  ByType(arrays.gradient_type, [&]<typename T>(T) {
    switch (rule.kind) {
      case Kind::kAdam:
        return launch(UpdateKernel<Kind::kAdam, T>);
      case Kind::kMomentum:
        return launch(UpdateKernel<Kind::kMomentum, T>);
      case Kind::kPlainSgd:
        return launch(UpdateKernel<Kind::kPlainSgd, T>);
      case Kind::kLion:
        return launch(UpdateKernel<Kind::kLion, T>);
      case Kind::kAdagrad:
        return launch(UpdateKernel<Kind::kAdagrad, T>);
    }
  });
}

}  // namespace zerod::kernels::cuda
