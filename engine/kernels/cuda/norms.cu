// LayerNorm and RMSNorm. A group of neighbouring threads has a row, so a block has one row or
// several. All of a block's threads take every turn, since they meet at its barriers.

#include <bit>

#include "engine/kernels/cuda/arithmetic.cuh"
#include "engine/kernels/cuda/packs.cuh"

namespace zerod::kernels::cuda {
namespace {

// Enough threads that none has more than `each` packs, if a block has so many.
int GroupFor(int64_t packs, int each) {
  return static_cast<int>(std::bit_ceil(std::min<uint64_t>(DivideUp(packs, each), kThreads)));
}

template <typename T, int N>
__device__ Pack<T, N> LoadSum(const NormArrays& arrays, int64_t index) {
  const auto input = Load<T, N>(arrays.input, index);
  if (arrays.addend == nullptr) return input;
  const auto addend = Load<T, N>(arrays.addend, index);
  float sum[N];
#pragma unroll
  for (int k = 0; k < N; ++k) sum[k] = input[k] + addend[k];
  return Rounded<T>(sum);
}

// Only a row's first reading is from memory: the others are from the cache.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 5) NormalizeKernel(NormArrays arrays, int group) {
  const int groups = kThreads / group;
  const int lane = threadIdx.x % group;
  const auto width = static_cast<float>(arrays.width);
  for (int64_t turn = blockIdx.x; turn * groups < arrays.rows; turn += gridDim.x) {
    const int64_t row = turn * groups + threadIdx.x / group;
    const auto for_packs = [&](const auto& function) {
      if (row >= arrays.rows) return;
      for (int64_t column = lane * N; column < arrays.width; column += group * N) {
        function(LoadSum<T, N>(arrays, row * arrays.width + column), column);
      }
    };
    float mean = 0;
    if (arrays.centred) {
      for_packs([&](const Pack<T, N>& input, int64_t) {
#pragma unroll
        for (int k = 0; k < N; ++k) mean += input[k];
      });
      mean = Reduced(mean, group, Plus()) / width;
    }
    float squares = 0;
    for_packs([&](const Pack<T, N>& input, int64_t) {
#pragma unroll
      for (int k = 0; k < N; ++k) squares = MulAdd(input[k] - mean, input[k] - mean, squares);
    });
    const float scale = 1 / sqrtf(Reduced(squares, group, Plus()) / width + arrays.eps);
    for_packs([&](const Pack<T, N>& input, int64_t column) {
      const auto weight = Load<T, N>(arrays.weight, column);
      const auto bias = LoadIf<T, N>(arrays.centred, arrays.bias, column);
      float output[N];
#pragma unroll
      for (int k = 0; k < N; ++k) {
        output[k] =
            MulAdd(Standardized(input[k], mean, scale), weight[k] + arrays.weight_offset, bias[k]);
      }
      Store<T>(arrays.output, row * arrays.width + column, output);
      if (arrays.sum != nullptr) StorePack(arrays.sum, row * arrays.width + column, input);
    });
    if (lane == 0 && row < arrays.rows) {
      arrays.moments[2 * row] = mean;
      arrays.moments[2 * row + 1] = scale;
    }
  }
}

// Backward reads its inputs once. A thread keeps to the same few packs of columns in all its rows,
// so their sums for the weight and the bias stay in its registers. A row that is wider than a block
// can hold so is cut into tiles, and each tile's block reads the rest only for the row's two means.
constexpr int kHeld = 2;

struct Backward {
  int group;
  int64_t parts;
  int64_t tiles;
};

// Adds up the groups' sums for one pack of each thread, and stores those that are within `room`.
template <int N>
__device__ void StorePart(const float (&sums)[N], int group, float* to, int64_t room) {
  __shared__ float staged[kThreads * N];
  __syncthreads();  // The last call's have been read.
#pragma unroll
  for (int k = 0; k < N; ++k) staged[threadIdx.x * N + k] = sums[k];
  __syncthreads();
  for (int column = threadIdx.x; column < group * N && column < room; column += kThreads) {
    float sum = 0;
    for (int i = column; i < kThreads * N; i += group * N) sum += staged[i];
    to[column] = sum;
  }
}

template <typename T, int N, bool kCentred>
__device__ void BackwardTile(const NormArrays& arrays, Backward plan, int64_t part, int64_t tile) {
  const int groups = kThreads / plan.group;
  const int step = plan.group * N;
  const int offset = threadIdx.x % plan.group * N;
  const int64_t begin = tile * kHeld * step;
  const float inverse_width = 1 / static_cast<float>(arrays.width);
  float weight_sums[kHeld][N] = {};
  float bias_sums[kHeld][N] = {};

  for (int64_t turn = part; turn * groups < arrays.rows; turn += plan.parts) {
    const int64_t row = turn * groups + threadIdx.x / plan.group;
    const int64_t width = row < arrays.rows ? arrays.width : 0;
    const int64_t start = row * arrays.width;
    const float mean = LoadIf<float, 1>(kCentred && width > 0, arrays.moments, 2 * row)[0];
    const float scale = LoadIf<float, 1>(width > 0, arrays.moments, 2 * row + 1)[0];
    Pack<T, N> inputs[kHeld];
    Pack<T, N> gradients[kHeld];
#pragma unroll
    for (int p = 0; p < kHeld; ++p) {
      const int64_t column = begin + (offset + p * step);
      inputs[p] = LoadIf<T, N>(column < width, arrays.input, start + column);
      gradients[p] = LoadIf<T, N>(column < width, arrays.gradient, start + column);
    }

    float totals[2] = {};  // Of the weighted gradient, and of that times the standardized input.
    const auto add = [&](const Pack<T, N>& input, const Pack<T, N>& gradient, int64_t column) {
      const auto weight = Load<T, N>(arrays.weight, column);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const float weighted = gradient[k] * (weight[k] + arrays.weight_offset);
        if (kCentred) totals[0] += weighted;
        totals[1] = MulAdd(weighted, Standardized(input[k], mean, scale), totals[1]);
      }
    };
    if (plan.tiles == 1) {
#pragma unroll
      for (int p = 0; p < kHeld; ++p) {
        if (offset + p * step < width) add(inputs[p], gradients[p], offset + p * step);
      }
    } else {
#pragma unroll 1
      for (int64_t column = offset; column < width; column += step) {
        add(Load<T, N>(arrays.input, start + column), Load<T, N>(arrays.gradient, start + column),
            column);
      }
    }
    Reduce(totals, plan.group, Plus());
    const float shift = totals[0] * inverse_width;
    const float slope = totals[1] * inverse_width * scale;

#pragma unroll
    for (int p = 0; p < kHeld; ++p) {
      const int64_t column = begin + (offset + p * step);
      if (column >= width) continue;
      const auto weight = Load<T, N>(arrays.weight, column);
      const auto addend = LoadIf<T, N>(arrays.addend != nullptr, arrays.addend, start + column);
      float output[N];
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const float input = inputs[p][k];
        const float gradient = gradients[p][k];
        output[k] = NormInputGradient(gradient * (weight[k] + arrays.weight_offset), input, mean,
                                      scale, shift, slope) +
                    addend[k];
        weight_sums[p][k] = MulAdd(gradient, Standardized(input, mean, scale), weight_sums[p][k]);
        bias_sums[p][k] += gradient;
      }
      Store<T>(arrays.output, start + column, output);
    }
  }

#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const int64_t column = begin + p * step;
    float* const to = arrays.parts + part * 2 * arrays.width + column;
    StorePart(weight_sums[p], plan.group, to, arrays.width - column);
    if (kCentred) StorePart(bias_sums[p], plan.group, to + arrays.width, arrays.width - column);
  }
}

template <typename T, int N, bool kCentred>
__global__ void __launch_bounds__(kThreads, 2)
    NormalizeBackwardKernel(NormArrays arrays, Backward plan) {
  for (int64_t i = blockIdx.x; i < plan.parts * plan.tiles; i += gridDim.x) {
    BackwardTile<T, N, kCentred>(arrays, plan, i / plan.tiles, i % plan.tiles);
  }
}

// A block has a warp's width of columns, and each of its warps a share of the parts.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    SumPartsKernel(NormArrays arrays, int64_t parts, int64_t columns) {
  __shared__ float staged[kThreads];
  for (int64_t turn = blockIdx.x; turn * kWarp < columns; turn += gridDim.x) {
    const int64_t column = turn * kWarp + threadIdx.x % kWarp;
    float sum[] = {0};
    if (column < columns) {
#pragma unroll 16
      for (int64_t part = threadIdx.x / kWarp; part < parts; part += kThreads / kWarp) {
        sum[0] += arrays.parts[part * 2 * arrays.width + column];
      }
    }
    __syncthreads();  // The last turn's have been read.
    staged[threadIdx.x] = sum[0];
    __syncthreads();
    if (threadIdx.x >= kWarp || column >= columns) continue;
    for (int i = threadIdx.x + kWarp; i < kThreads; i += kWarp) sum[0] += staged[i];
    Store<T>(arrays.sums, column, sum);
  }
}

bool AllAligned(const NormArrays& arrays) {
  return Aligned(arrays.input, arrays.weight, arrays.addend, arrays.output, arrays.sum, arrays.bias,
                 arrays.gradient);
}

}  // namespace

void CudaBackend::Normalize(const NormArrays& arrays) const {
  ByTypeAndPack(arrays.type, arrays.width, AllAligned(arrays), [&]<typename T, int N>(T, Count<N>) {
    const int group = GroupFor(arrays.width / N, 4);
    Launch("norm", queue_, NormalizeKernel<T, N>, DivideUp(arrays.rows, kThreads / group), arrays,
           group);
  });
}

// About two blocks for each of an H100's 132 multiprocessors, which is what their registers allow.
// It is not asked of the device, so that the order of the sums is the same on every one.
int64_t CudaBackend::NormParts(int64_t rows) const {
  return std::min({DivideUp(rows, 8), int64_t{256}, queue_.most_blocks});
}

void CudaBackend::NormalizeBackward(const NormArrays& arrays) const {
  ByTypeAndPack(arrays.type, arrays.width, AllAligned(arrays), [&]<typename T, int N>(T, Count<N>) {
    const int group = GroupFor(arrays.width / N, kHeld);
    const Backward plan{group, NormParts(arrays.rows),
                        DivideUp(arrays.width, int64_t{group} * kHeld * N)};
    Launch(
        "norm's backward", queue_,
        arrays.centred ? NormalizeBackwardKernel<T, N, true> : NormalizeBackwardKernel<T, N, false>,
        plan.parts * plan.tiles, arrays, plan);
    const int64_t columns = arrays.centred ? 2 * arrays.width : arrays.width;
    Launch("sum of a norm's parts", queue_, SumPartsKernel<T>, DivideUp(columns, kWarp), arrays,
           plan.parts, columns);
  });
}

}  // namespace zerod::kernels::cuda
