// The cast to FP8, which also transposes and finds the maximum. It gives the CPU's numbers.

#include "engine/kernels/cuda/arithmetic.cuh"
#include "engine/kernels/cuda/packs.cuh"

namespace zerod::kernels::cuda {
namespace {

// As integers, the bits of floats with no sign are in order, with Inf and then NaN on top.
constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr uint32_t kNanBits = 0x7fffffff;

__device__ uint32_t SizeBits(float value) { return __float_as_uint(value) & kNanBits; }

__device__ void Raise(float* maximum, uint32_t bits) {
  atomicMax(reinterpret_cast<unsigned*>(maximum), bits);
}

__device__ uint32_t Fp8Byte(float value, float scale, bool e4m3) {
  const Strict size = NearestFp8(e4m3, Splat<Strict>(), Strict{fabsf(value)} * Strict{scale});
  // With the format's bias, its exponent and mantissa are a float's, even if it is subnormal.
  const uint32_t bits = __float_as_uint((size * Strict{e4m3 ? 0x1p-120f : 0x1p-112f}).value);
  return (bits >> (e4m3 ? 20 : 21)) | (__float_as_uint(value) >> 24 & 0x80);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) OwnMaximumKernel(Fp8Arrays arrays) {
  uint32_t maximum = 0;
  ForPacks<kFullPack<T>>(arrays.rows * arrays.columns, Aligned(arrays.source), OfGrid(),
                         [&]<int N>(Count<N>, int64_t i) {
                           const auto values = Load<T, N>(arrays.source, i);
#pragma unroll
                           for (int k = 0; k < N; ++k)
                             maximum = Larger()(maximum, SizeBits(values[k]));
                         });
  maximum = Reduced(maximum, kThreads, Larger());
  if (threadIdx.x == 0) Raise(&arrays.results->own_maximum, maximum);
}

// A thread has a patch of 8 rows by N columns, and transposes it in its registers. A block's
// patches are a tile, 8 across, so that a warp's stores fill whole sectors of 32 bytes either way
// round.
constexpr int kPatchRows = 8;
constexpr int kPatchesAcross = 8;
constexpr int kTileRows = kThreads / kPatchesAcross * kPatchRows;
static_assert(kFp8Alignment % kPatchRows == 0);

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    RoundKernel(Fp8Arrays arrays, int64_t across, int64_t tiles) {
  const float past = arrays.past_maximum;
  const float scale = Fp8Scale(past > 0 ? past : arrays.results->own_maximum, arrays.e4m3);
  uint32_t maximum = 0;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t row = tile / across * kTileRows + threadIdx.x / kPatchesAcross * kPatchRows;
    const int64_t column = (tile % across * kPatchesAcross + threadIdx.x % kPatchesAcross) * N;
    if (row >= arrays.padded_rows || column >= arrays.columns) continue;
    Pack<T, N> patch[kPatchRows];
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) {
      patch[r] =
          LoadIf<T, N>(row + r < arrays.rows, arrays.source, (row + r) * arrays.columns + column);
    }
    Pack<uint8_t, kPatchRows> turned[N];
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) {
      Pack<uint8_t, N> bytes;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        maximum = Larger()(maximum, SizeBits(patch[r][k]));
        turned[k].elements[r] = bytes.elements[k] = Fp8Byte(patch[r][k], scale, arrays.e4m3);
      }
      if (arrays.values != nullptr && row + r < arrays.rows) {
        StorePack(arrays.values, (row + r) * arrays.columns + column, bytes);
      }
    }
    if (arrays.transposed == nullptr) continue;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      StorePack(arrays.transposed, (column + k) * arrays.padded_rows + row, turned[k]);
    }
  }
  maximum = Reduced(maximum, kThreads, Larger());
  if (threadIdx.x != 0) return;
  const bool finite = maximum < kInfinityBits;
  Raise(&arrays.results->maximum, finite ? maximum : kNanBits);
  Raise(&arrays.results->inverse_scale, finite ? SizeBits(1 / scale) : kNanBits);
}

}  // namespace

void CudaBackend::RoundToFp8(const Fp8Arrays& arrays) const {
  const bool aligned = Aligned(arrays.source, arrays.values);
  ByTypeAndPack(arrays.type, arrays.columns, aligned, [&]<typename T, int N>(T, Count<N>) {
    if (!(arrays.past_maximum > 0)) {
      Launch("FP8 maximum", queue_, OwnMaximumKernel<T>,
             std::min(BlocksFor(arrays.rows * arrays.columns, N), kFewBlocks), arrays);
    }
    const int64_t across = DivideUp(arrays.columns, kPatchesAcross * N);
    const int64_t tiles = across * DivideUp(arrays.padded_rows, kTileRows);
    // Even an empty matrix has a scale.
    Launch("FP8 cast", queue_, RoundKernel<T, N>, std::max<int64_t>(tiles, 1), arrays, across,
           tiles);
  });
}

}  // namespace zerod::kernels::cuda
