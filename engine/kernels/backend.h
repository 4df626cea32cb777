#ifndef ZEROD_ENGINE_KERNELS_BACKEND_H_
#define ZEROD_ENGINE_KERNELS_BACKEND_H_

#include <cstdint>

#include "engine/kernels/arrays.h"
#include "engine/kernels/update_rule.h"

namespace zerod::kernels {

// One kind of device's kernels. The arrays have been checked, and may be empty.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual void AddInOrder(const SumArrays& arrays) const = 0;
  virtual void AddSquares(const SquareArrays& arrays) const = 0;
  virtual void Update(const UpdateRule& rule, const UpdateArrays& arrays) const = 0;
  virtual void WidenNf4(const Nf4Arrays& arrays) const = 0;
  virtual void CrossEntropy(const LogitArrays& arrays) const = 0;

  // Whether FP8 numbers are bytes. Otherwise they are floats, and are never transposed.
  virtual bool PacksFp8() const = 0;
  virtual void RoundToFp8(const Fp8Arrays& arrays) const = 0;

  virtual void Normalize(const NormArrays& arrays) const = 0;
  virtual int64_t NormParts(int64_t rows) const = 0;
  virtual void NormalizeBackward(const NormArrays& arrays) const = 0;
  virtual void Activate(const ActivationArrays& arrays) const = 0;
  virtual void Rotate(const RotationArrays& arrays) const = 0;
  virtual void AddRows(const RowArrays& arrays) const = 0;
};

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_BACKEND_H_
