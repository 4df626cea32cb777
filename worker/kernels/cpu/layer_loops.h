// The inner loops of layer_kernels.h, each for one row or span. See vector_loops.h.

#ifndef ZEROD_WORKER_KERNELS_CPU_LAYER_LOOPS_H_
#define ZEROD_WORKER_KERNELS_CPU_LAYER_LOOPS_H_

#include <cstdint>

#include "core/config.h"
#include "core/shard_layout.h"
#include "worker/kernels/sigmoid_unit.h"

namespace zerod::kernels::cpu {

// With a `gradient`, a loop runs backward, and `output` gets the input's gradient.

struct NormArrays {
  Precision type;
  int64_t width;
  bool centred;
  const void* input;
  const void* weight;
  void* output;
  float* moments;
  // Forward.
  const void* bias;  // If `centred`.
  float eps;
  // Backward.
  const void* gradient;
  float* sums;  // The rows' gradients of the weight, and then of the bias, are added here.
};
void Normalize(const NormArrays& arrays, Range rows);

struct ActivationArrays {
  Precision type;
  SigmoidUnit unit;
  const void* input;
  const void* factor;  // May be null.
  void* output;
  const void* gradient;
  void* factor_gradient;
};
void Activate(const ActivationArrays& arrays, Range elements);

struct RotationArrays {
  Precision type;
  int64_t heads;
  int64_t width;
  const void* input;
  const float* turns;
  float direction;  // 1 or -1.
  void* output;
};
void Rotate(const RotationArrays& arrays, Range tokens);

}  // namespace zerod::kernels::cpu

#endif  // ZEROD_WORKER_KERNELS_CPU_LAYER_LOOPS_H_
