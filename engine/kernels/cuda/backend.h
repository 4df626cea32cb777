// The CUDA kernels. They know nothing of LibTorch, so nvcc alone builds them; and they use so
// little of CUDA that tests/engine/support/emulator/ runs the same source on a CPU.
//
// Each takes any size and alignment: it moves 16 bytes at a time where it can, and otherwise one
// element. Sums have a fixed order, and the only atomics are on integers.

#ifndef ZEROD_ENGINE_KERNELS_CUDA_BACKEND_H_
#define ZEROD_ENGINE_KERNELS_CUDA_BACKEND_H_

#include <cstdint>

#include "engine/kernels/backend.h"

struct CUstream_st;

namespace zerod::kernels::cuda {

struct Queue {
  CUstream_st* stream = nullptr;  // Of the current device.
  int64_t most_blocks = int64_t{1}
                        << 20;  // In a grid. With more work, each block takes several turns.
};

// A launch that fails throws std::runtime_error.
class CudaBackend : public Backend {
 public:
  explicit CudaBackend(Queue queue) : queue_(queue) {}

  void AddInOrder(const SumArrays& arrays) const override;
  void AddSquares(const SquareArrays& arrays) const override;
  void Update(const UpdateRule& rule, const UpdateArrays& arrays) const override;
  void WidenNf4(const Nf4Arrays& arrays) const override;
  void CrossEntropy(const LogitArrays& arrays) const override;
  bool PacksFp8() const override { return true; }
  void RoundToFp8(const Fp8Arrays& arrays) const override;
  void Normalize(const NormArrays& arrays) const override;
  int64_t NormParts(int64_t rows) const override;
  void NormalizeBackward(const NormArrays& arrays) const override;
  void Activate(const ActivationArrays& arrays) const override;
  void Rotate(const RotationArrays& arrays) const override;
  void AddRows(const RowArrays& arrays) const override;

 private:
  Queue queue_;
};

}  // namespace zerod::kernels::cuda

#endif  // ZEROD_ENGINE_KERNELS_CUDA_BACKEND_H_
