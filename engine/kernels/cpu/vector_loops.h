// The CPU kernels' inner loops: one thread, raw memory, and the instruction set chosen at run time.
// They are apart from LibTorch, since they are compiled once for each set.

#ifndef ZEROD_ENGINE_KERNELS_CPU_VECTOR_LOOPS_H_
#define ZEROD_ENGINE_KERNELS_CPU_VECTOR_LOOPS_H_

#include <cstdint>

#include "core/shard_layout.h"
#include "engine/kernels/arrays.h"
#include "engine/kernels/update_rule.h"

namespace zerod::kernels::cpu {

// In these five, a Range is of whole blocks. The first returns its fault, or 0.
int64_t AddInOrder(const SumArrays& arrays, Range range);
void AddSquares(const SquareArrays& arrays, Range range, uint64_t* words);
void Update(const UpdateRule& rule, const UpdateArrays& arrays, Range range);
void ConvertMoments(const UpdateArrays& arrays, Range range, bool unpack);
void ConvertNf4(const Nf4Arrays& arrays, Range range, bool widen);

// Returns the row's loss. `scratch` has room for classes + kBlock floats.
float CrossEntropy(const LogitArrays& arrays, int64_t row, float* scratch);

// Returns the maximum.
float RoundToFp8(const Fp8Arrays& arrays, float scale, Range range);

}  // namespace zerod::kernels::cpu

#endif  // ZEROD_ENGINE_KERNELS_CPU_VECTOR_LOOPS_H_
