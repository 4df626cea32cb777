#include "engine/kernels/cpu/backend.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <vector>

#include "engine/kernels/cpu/layer_loops.h"
#include "engine/kernels/cpu/vector_loops.h"
#include "engine/kernels/findings.h"
#include "engine/kernels/fp8_scale.h"

#ifndef _OPENMP
#error "at::parallel_for uses one thread unless this file is compiled with OpenMP"
#endif

namespace zerod::kernels::cpu {
namespace {

constexpr int64_t kElementsWorthAThread = int64_t{1} << 15;
// A norm's weight's gradient is summed over so many rows at a time, whichever thread has them.
constexpr int64_t kRowsInAPart = 64;

template <typename Function>
void ForRows(int64_t rows, int64_t width, const Function& function) {
  at::parallel_for(0, rows, DivideUp(kElementsWorthAThread, std::max<int64_t>(width, 1)),
                   [&](int64_t begin, int64_t end) { function(Range{begin, end}); });
}

template <typename Function>
void ForBlocks(int64_t numel, const Function& function) {
  ForRows(numel / kBlock, kBlock,
          [&](Range blocks) { function(Range{blocks.begin * kBlock, blocks.end * kBlock}); });
}

// Returns the maximum.
float RoundWithScale(const Fp8Arrays& arrays, float scale) {
  std::mutex mutex;
  float maximum = 0;
  ForRows(arrays.rows * arrays.columns, 1, [&](Range elements) {
    const float part = RoundToFp8(arrays, scale, elements);
    const std::scoped_lock lock(mutex);
    if (std::isnan(part) || part > maximum) maximum = part;
  });
  return maximum;
}

class CpuBackend : public Backend {
 public:
  void AddInOrder(const SumArrays& arrays) const override {
    std::mutex mutex;
    ForBlocks(arrays.numel, [&](Range range) {
      const int64_t fault = cpu::AddInOrder(arrays, range);
      const std::scoped_lock lock(mutex);
      if (arrays.fault != nullptr) *arrays.fault = std::max(*arrays.fault, fault);
    });
  }

  void AddSquares(const SquareArrays& arrays) const override {
    std::mutex mutex;
    ForBlocks(arrays.numel, [&](Range range) {
      uint64_t words[kSquareWords] = {};
      cpu::AddSquares(arrays, range, words);
      const std::scoped_lock lock(mutex);
      for (int i = 0; i < kSquareWords; ++i) arrays.words[i] += words[i];
    });
  }

  void Update(const UpdateRule& rule, const UpdateArrays& arrays) const override {
    ForBlocks(arrays.numel, [&](Range range) { cpu::Update(rule, arrays, range); });
  }

  void WidenNf4(const Nf4Arrays& arrays) const override {
    ForBlocks(arrays.numel, [&](Range range) { ConvertNf4(arrays, range, /*widen=*/true); });
  }

  void CrossEntropy(const LogitArrays& arrays) const override {
    at::parallel_for(0, arrays.rows, 1, [&](int64_t begin, int64_t end) {
      std::vector<float> scratch(arrays.classes + kBlock);
      for (int64_t row = begin; row < end; ++row) {
        const int64_t target = arrays.targets[row];
        TORCH_CHECK(target >= 0 && target < arrays.classes, "target ", target,
                    " is not one of the ", arrays.classes, " classes");
        arrays.losses[row] = cpu::CrossEntropy(arrays, row, scratch.data());
      }
    });
  }

  bool PacksFp8() const override { return false; }

  void RoundToFp8(const Fp8Arrays& arrays) const override {
    const float past = arrays.past_maximum;
    const float scale = Fp8Scale(past > 0 ? past : RoundWithScale(arrays, 1), arrays.e4m3);
    const float maximum = RoundWithScale(arrays, scale);
    *arrays.results = {std::isnan(maximum) ? maximum : 1 / scale, maximum};
  }

  void Normalize(const NormArrays& arrays) const override {
    ForRows(arrays.rows, arrays.width, [&](Range rows) { cpu::Normalize(arrays, rows); });
  }

  int64_t NormParts(int64_t rows) const override { return DivideUp(rows, kRowsInAPart); }

  void NormalizeBackward(const NormArrays& arrays) const override {
    const int64_t parts = NormParts(arrays.rows);
    ForRows(parts, kRowsInAPart * arrays.width, [&](Range range) {
      NormArrays own = arrays;
      for (int64_t part = range.begin; part < range.end; ++part) {
        own.parts = arrays.parts + part * 2 * arrays.width;
        std::fill_n(own.parts, 2 * arrays.width, 0.0f);
        cpu::Normalize(own,
                       {part * kRowsInAPart, std::min(arrays.rows, (part + 1) * kRowsInAPart)});
      }
    });
    SumNormParts(arrays, parts);
  }

  void Activate(const ActivationArrays& arrays) const override {
    ForRows(arrays.rows, arrays.width, [&](Range rows) { cpu::Activate(arrays, rows); });
  }

  void Rotate(const RotationArrays& arrays) const override {
    ForRows(arrays.tokens, arrays.heads * arrays.width,
            [&](Range tokens) { cpu::Rotate(arrays, tokens); });
  }

  void AddRows(const RowArrays& arrays) const override {
    ForRows(arrays.groups, arrays.width, [&](Range groups) { cpu::AddRows(arrays, groups); });
  }
};

}  // namespace

std::unique_ptr<Backend> MakeBackend() { return std::make_unique<CpuBackend>(); }

void PackMoments(const UpdateArrays& arrays) {
  ForBlocks(arrays.numel, [&](Range range) { ConvertMoments(arrays, range, /*unpack=*/false); });
}

void UnpackMoments(const UpdateArrays& arrays) {
  ForBlocks(arrays.numel, [&](Range range) { ConvertMoments(arrays, range, /*unpack=*/true); });
}

void RoundToNf4(const Nf4Arrays& arrays) {
  ForBlocks(arrays.numel, [&](Range range) { ConvertNf4(arrays, range, /*widen=*/false); });
}

}  // namespace zerod::kernels::cpu
