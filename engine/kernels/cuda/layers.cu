// Activations, RoPE, and the two ends of a vocabulary.

#include <limits>

#include "engine/kernels/cuda/arithmetic.cuh"
#include "engine/kernels/cuda/packs.cuh"

namespace zerod::kernels::cuda {
namespace {

template <typename T, int N, bool kBackward>
__global__ void __launch_bounds__(kThreads) ActivateKernel(ActivationArrays arrays) {
  const Share share = OfGrid();
  for (int64_t i = share.first * N; i < arrays.rows * arrays.width; i += share.step * N) {
    const int64_t index = arrays.gated ? i + i / arrays.width * arrays.width : i;
    const auto input = Load<T, N>(arrays.input, index);
    const auto factors = LoadIf<T, N>(arrays.gated, arrays.input, index + arrays.width);
    const auto gradient = LoadIf<T, N>(kBackward, arrays.gradient, i);
    float output[N];
    float input_gradient[N];
    float factor_gradient[N];
#pragma unroll
    for (int k = 0; k < N; ++k) {
      float derivative;
      const float value = ActivateElement(arrays.unit, Splat<float>(), input[k], derivative);
      const float factor = arrays.gated ? factors[k] : 1;
      output[k] = value * factor;
      input_gradient[k] = gradient[k] * derivative * factor;
      factor_gradient[k] = gradient[k] * value;
    }
    if (arrays.output != nullptr) Store<T>(arrays.output, i, output);
    if (!kBackward) continue;
    Store<T>(arrays.input_gradient, index, input_gradient);
    if (arrays.gated) Store<T>(arrays.input_gradient, index + arrays.width, factor_gradient);
  }
}

// A thread has a pack in a head's first half, and its partner in the second.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads) RotateKernel(RotationArrays arrays) {
  const int64_t half = arrays.width / 2;
  const Share share = OfGrid();
  for (int64_t i = share.first * N; i < arrays.tokens * arrays.heads * half; i += share.step * N) {
    const int64_t head = i / half;
    const int64_t column = i - head * half;
    const int64_t token = head / arrays.heads;
    const int64_t offset = (head - token * arrays.heads) * arrays.width + column;
    const int64_t turn = token * arrays.width + column;
    const auto low = Load<T, N>(arrays.input, token * arrays.input_stride + offset);
    const auto high = Load<T, N>(arrays.input, token * arrays.input_stride + offset + half);
    const auto cosines = Load<float, N>(arrays.cos_sin, turn);
    const auto sines = Load<float, N>(arrays.cos_sin, turn + half);
    float first[N];
    float second[N];
#pragma unroll
    for (int k = 0; k < N; ++k) {
      first[k] = low[k];
      second[k] = high[k];
      RotatePair(cosines[k], sines[k] * arrays.direction, first[k], second[k]);
    }
    Store<T>(arrays.output, token * arrays.output_stride + offset, first);
    Store<T>(arrays.output, token * arrays.output_stride + offset + half, second);
  }
}

// A thread has a pack of one row of the table, and all of that row's terms.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads) AddRowsKernel(RowArrays arrays) {
  const Share share = OfGrid();
  for (int64_t i = share.first * N; i < arrays.groups * arrays.width; i += share.step * N) {
    const int64_t group = i / arrays.width;
    const int64_t column = i - group * arrays.width;
    float sums[N] = {};
    const auto add = [&](const Pack<T, N>& terms) {
#pragma unroll
      for (int k = 0; k < N; ++k) sums[k] += terms[k];
    };
    const int64_t end = arrays.starts[group + 1];
#pragma unroll 4
    for (int64_t term = arrays.starts[group]; term < end; ++term) {
      add(Load<T, N>(arrays.terms, arrays.places[term] * arrays.width + column));
    }
    const int64_t index = arrays.rows[group] * arrays.width + column;
    add(Load<T, N>(arrays.table, index));
    Store<T>(arrays.table, index, sums);
  }
}

// Large blocks keep few rows in flight, so that a row's second reading finds it in the cache.
constexpr int kRowThreads = 512;

// A block has a row. One pass finds both its maximum and its sum, and another writes the gradient.
template <typename T>
__global__ void __launch_bounds__(kRowThreads, 2) CrossEntropyKernel(LogitArrays arrays) {
  const Share share{threadIdx.x, kRowThreads};
  for (int64_t row = blockIdx.x; row < arrays.rows; row += gridDim.x) {
    T* const logits = static_cast<T*>(arrays.logits) + row * arrays.stride;
    const int64_t target = arrays.targets[row];
    const bool is_class = target >= 0 && target < arrays.classes;
    const float target_logit = LoadIf<T, 1>(is_class, logits, target)[0];

    // Finite, so that a logit of -Inf makes no NaN.
    float own_largest = std::numeric_limits<float>::lowest();
    float own_total = is_class ? 0 : std::numeric_limits<float>::quiet_NaN();
    ForPacks<2 * kFullPack<T>>(arrays.classes, Aligned(logits), share,
                               [&]<int N>(Count<N>, int64_t i) {
                                 const auto values = Load<T, N>(logits, i);
                                 const float before = own_largest;
#pragma unroll
                                 for (int k = 0; k < N; ++k)
                                   own_largest = fmaxf(own_largest, values[k]);
                                 float sum = 0;
#pragma unroll
                                 for (int k = 0; k < N; ++k) sum += __expf(values[k] - own_largest);
                                 own_total = own_total * __expf(before - own_largest) + sum;
                               });
    const float largest = Reduced(own_largest, kRowThreads, Larger());
    const float total = Reduced(own_total * __expf(own_largest - largest), kRowThreads, Plus());
    if (threadIdx.x == 0) arrays.losses[row] = logf(total) - (target_logit - largest);
    if (arrays.gradient_scale == nullptr) continue;

    const float factor = *arrays.gradient_scale / total;
    ForPacks<kFullPack<T>>(arrays.classes, Aligned(logits), share, [&]<int N>(Count<N>, int64_t i) {
      const auto values = Load<T, N>(logits, i);
      float gradient[N];
#pragma unroll
      for (int k = 0; k < N; ++k) gradient[k] = __expf(values[k] - largest) * factor;
      Store<T>(logits, i, gradient);
    });
    __syncthreads();
    if (threadIdx.x == 0 && is_class) {
      const float gradient[] = {(__expf(target_logit - largest) - total) * factor};
      Store<T>(logits, target, gradient);
    }
  }
}

}  // namespace

void CudaBackend::Activate(const ActivationArrays& arrays) const {
  const bool aligned = Aligned(arrays.input, arrays.output, arrays.gradient, arrays.input_gradient);
  ByTypeAndPack(arrays.type, arrays.width, aligned, [&]<typename T, int N>(T, Count<N>) {
    Launch("activation", queue_,
           arrays.gradient != nullptr ? ActivateKernel<T, N, true> : ActivateKernel<T, N, false>,
           BlocksFor(arrays.rows * arrays.width, N), arrays);
  });
}

void CudaBackend::Rotate(const RotationArrays& arrays) const {
  const int64_t half = arrays.width / 2;
  ByTypeAndPack(arrays.type, half | arrays.input_stride | arrays.output_stride,
                Aligned(arrays.input, arrays.cos_sin, arrays.output),
                [&]<typename T, int N>(T, Count<N>) {
                  Launch("rotation", queue_, RotateKernel<T, N>,
                         BlocksFor(arrays.tokens * arrays.heads * half, N), arrays);
                });
}

void CudaBackend::AddRows(const RowArrays& arrays) const {
  ByTypeAndPack(arrays.type, arrays.width, Aligned(arrays.terms, arrays.table),
                [&]<typename T, int N>(T, Count<N>) {
                  Launch("sum of rows", queue_, AddRowsKernel<T, N>,
                         BlocksFor(arrays.groups * arrays.width, N), arrays);
                });
}

void CudaBackend::CrossEntropy(const LogitArrays& arrays) const {
  ByType(arrays.type, [&]<typename T>(T) {
    Launch<kRowThreads>("cross-entropy", queue_, CrossEntropyKernel<T>, arrays.rows, arrays);
  });
}

}  // namespace zerod::kernels::cuda
