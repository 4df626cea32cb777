// The inner loops of matrix products and of attention. See vector_loops.h.

#ifndef ZEROD_ENGINE_KERNELS_CPU_PRODUCT_LOOPS_H_
#define ZEROD_ENGINE_KERNELS_CPU_PRODUCT_LOOPS_H_

#include <cstdint>

#include "engine/kernels/cpu/matrix.h"

namespace zerod::kernels::cpu {

// The floats of scratch space that Multiply() needs, for this `out` or any part of it.
int64_t ProductRoom(const Matrix& out);

// out = left × right, or with `add`, out += left × right. The three may be of any types, and the
// rows of `out` are contiguous. Sums are in fp32, in an order that depends on their length alone.
void Multiply(const Matrix& out, const Matrix& left, const Matrix& right, bool add, float* room);

// Both have contiguous rows, and one is fp32.
void Convert(const Matrix& to, const Matrix& from);

// One query's scores. Both arrays have room for `length` rounded up to kScoreAlignment.
inline constexpr int64_t kScoreAlignment = 16;
struct ScoreRow {
  float* scores;     // They become the weights of the values, after dropout.
  float* gradients;  // Null in forward. Those of the weights, which become those of the scores.
  int64_t length;
  Range seen;
  float scale;
  double dropout;
  uint64_t key;  // What is dropped is a function of this and of the place in `seen`.
};

void Softmax(const ScoreRow& row);

}  // namespace zerod::kernels::cpu

#endif  // ZEROD_ENGINE_KERNELS_CPU_PRODUCT_LOOPS_H_
