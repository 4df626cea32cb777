// The kernels over a bucket's flat tensors. They give the CPU's bits.

#include "engine/kernels/cuda/arithmetic.cuh"
#include "engine/kernels/cuda/packs.cuh"
#include "engine/kernels/findings.h"
#include "engine/kernels/packed_moments.h"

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

template <int N>
__device__ void StoreWeights(const UpdateArrays& arrays, int64_t i, const float (&values)[N]) {
  if (arrays.weights == nullptr) return;
  switch (arrays.weights_type) {
    case Element::kFp32:
      return Store<float>(arrays.weights, i, values);
    case Element::kBf16:
      return Store<__nv_bfloat16>(arrays.weights, i, values);
    case Element::kFp16:
      return Store<__half>(arrays.weights, i, values);
  }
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
    StoreWeights(arrays, i, master.elements);
  });
}

// A warp takes a block of elements, and a thread N neighbours at a time.
template <typename Gradient, int N>
__global__ void __launch_bounds__(kThreads, 4)
    UpdatePackedKernel(UpdateRule rule, UpdateArrays arrays) {
  constexpr int kEach = kBlock / kWarp;
  const Share share = OfGrid();
  for (int64_t begin = share.first * kEach; begin < arrays.numel; begin += share.step * kEach) {
    const uint32_t old_tops = arrays.tops[begin / kBlock];
    Levels levels[kEach];
    bool negative[kEach];
    uint32_t tops[2] = {};
#pragma unroll
    for (int part = 0; part < kEach; part += N) {
      const auto gradients = Load<Gradient, N>(arrays.gradient, begin + part);
      const auto codes = Load<uint16_t, N>(arrays.codes, begin + part);
      auto master = Load<float, N>(arrays.master, begin + part);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        Strict weight{master[k]};
        Strict first{FirstMoment(codes.elements[k], old_tops)};
        Strict second{SecondMoment(codes.elements[k], old_tops)};
        UpdateElement<UpdateRule::Kind::kAdam>(rule, Splat<Strict>(), Strict{gradients[k]}, weight,
                                               first, second);
        master.elements[k] = weight.value;
        levels[part + k] = {LevelOf(first.value, rule.salt), LevelOf(second.value, rule.salt)};
        negative[part + k] = first.value < 0;
        tops[0] = Larger()(tops[0], static_cast<uint32_t>(levels[part + k].first));
        tops[1] = Larger()(tops[1], static_cast<uint32_t>(levels[part + k].second));
      }
      Store<float>(arrays.master, begin + part, master.elements);
      StoreWeights(arrays, begin + part, master.elements);
    }
    ReduceInWarp(tops, kWarp, Larger());
    const Levels top{static_cast<int32_t>(tops[0]), static_cast<int32_t>(tops[1])};
#pragma unroll
    for (int part = 0; part < kEach; part += N) {
      Pack<uint16_t, N> codes;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        codes.elements[k] = PackMoments(levels[part + k], negative[part + k], top);
      }
      StorePack(arrays.codes, begin + part, codes);
    }
    if (begin % kBlock == 0) arrays.tops[begin / kBlock] = PackTops(top);
  }
}

// A thread takes a word of codes.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    WidenNf4Kernel(Nf4Arrays arrays, const __grid_constant__ Nf4Levels table) {
  __shared__ float levels[16];
  if (threadIdx.x < 16) levels[threadIdx.x] = table.values[threadIdx.x];
  __syncthreads();
  const Share share = OfGrid();
  for (int64_t begin = share.first * 8; begin < arrays.numel; begin += share.step * 8) {
    const Nf4Block& block = arrays.blocks[begin / kBlock];
    const uint32_t codes = block.codes[begin % kBlock / 8];
    const float maximum = block.maxima[begin % kBlock / kNf4Run];
#pragma unroll
    for (int part = 0; part < 8; part += N) {
      float values[N];
#pragma unroll
      for (int k = 0; k < N; ++k)
        values[k] = __fmul_rn(levels[codes >> 4 * (part + k) & 15], maximum);
      Store<T>(arrays.values, begin + part, values);
    }
  }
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
  const int64_t blocks = BlocksFor(arrays.numel, kFullPack<float>);
  const bool aligned = Aligned(arrays.gradient, arrays.master, arrays.first, arrays.second,
                               arrays.weights, arrays.codes);
  const auto launch = [&](auto kernel) {
    Launch("update", queue_, kernel, blocks, rule, arrays, aligned);
  };
  using Kind = UpdateRule::Kind;
  ByType(arrays.gradient_type, [&]<typename T>(T) {
    if (arrays.codes != nullptr) {
      return Launch("8-bit update", queue_,
                    aligned ? UpdatePackedKernel<T, 4> : UpdatePackedKernel<T, 1>, blocks, rule,
                    arrays);
    }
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

void CudaBackend::WidenNf4(const Nf4Arrays& arrays) const {
  ByTypeAndPack(arrays.type, kBlock, Aligned(arrays.values), [&]<typename T, int N>(T, Count<N>) {
    Launch("widening of NF4", queue_, WidenNf4Kernel<T, N>, BlocksFor(arrays.numel, 8), arrays,
           Nf4Levels());
  });
}

}  // namespace zerod::kernels::cuda
