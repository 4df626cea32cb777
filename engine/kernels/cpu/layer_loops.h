// The inner loops of layer_kernels.h. See vector_loops.h.

#ifndef ZEROD_ENGINE_KERNELS_CPU_LAYER_LOOPS_H_
#define ZEROD_ENGINE_KERNELS_CPU_LAYER_LOOPS_H_

#include <cstdint>

#include "core/shard_layout.h"
#include "engine/kernels/arrays.h"

namespace zerod::kernels::cpu {

// Backward adds to the first of `arrays.parts`.
void Normalize(const NormArrays& arrays, Range rows);
void SumNormParts(const NormArrays& arrays, int64_t parts);
void Activate(const ActivationArrays& arrays, Range rows);
void Rotate(const RotationArrays& arrays, Range tokens);
void AddRows(const RowArrays& arrays, Range groups);

}  // namespace zerod::kernels::cpu

#endif  // ZEROD_ENGINE_KERNELS_CPU_LAYER_LOOPS_H_
