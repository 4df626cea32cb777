// The CPU kernels' inner loops: one thread, raw memory, and the instruction set chosen at run time.
// They are apart from LibTorch, since they are compiled once for each set.

#ifndef ZEROD_WORKER_KERNELS_CPU_VECTOR_LOOPS_H_
#define ZEROD_WORKER_KERNELS_CPU_VECTOR_LOOPS_H_

#include <cstdint>
#include <span>

#include "core/config.h"
#include "core/exact_sum.h"
#include "core/shard_layout.h"
#include "worker/kernels/update_rule.h"

namespace zerod::kernels::cpu {

// See kernels.h for what each computes. A Range is of whole blocks.

struct SumArrays {
  float* sum;
  std::span<const void* const> sources;
  Precision source_type;
  bool overwrite;
};
// Returns index * sources + source of the first source element that is not finite, or -1.
int64_t AddInOrder(const SumArrays& arrays, Range range);

void AddSquares(const float* values, Range range, ExactSum& sum);

struct UpdateArrays {
  const float* gradient;
  float* master;
  float* first;
  float* second;
  void* weights;  // May be null.
  Precision weights_type;
};
void Update(const UpdateRule& rule, const UpdateArrays& arrays, Range range);

struct LogitRow {
  void* logits;
  Precision type;
  int64_t classes;
  int64_t target;
  const float* gradient_scale;  // May be null.
  float* scratch;               // Room for classes + kBlock floats.
};
float CrossEntropy(const LogitRow& row);

struct Fp8Arrays {
  const void* source;
  Precision source_type;
  float* rounded;
  float scale;
  float largest;       // Of the format.
  float least_normal;  // Of the format.
  int mantissa_bits;
};
// `range` may be of any length. Returns the maximum.
float RoundToFp8(const Fp8Arrays& arrays, Range range);

}  // namespace zerod::kernels::cpu

#endif  // ZEROD_WORKER_KERNELS_CPU_VECTOR_LOOPS_H_
