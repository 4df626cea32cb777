// Fused kernels for the layers between the matrix products. Each reads and writes its tensors
// once, and computes in fp32. Tensors are contiguous, of any size, and of one floating type.
// No result depends on the number of threads. They run where kernels.h says.

#ifndef ZEROD_ENGINE_KERNELS_LAYER_KERNELS_H_
#define ZEROD_ENGINE_KERNELS_LAYER_KERNELS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

#include "engine/kernels/sigmoid_unit.h"

namespace zerod::kernels {

struct Normalized {
  at::Tensor output;
  at::Tensor moments;  // For backward: each row's mean and inverse deviation, in fp32.
  at::Tensor sum;      // What was normalized.
};

// Over the last dimension: LayerNorm with a bias, and RMSNorm with none. `addend`, if defined, is
// added to the input first.
Normalized Normalize(const at::Tensor& input, const at::Tensor& addend, const at::Tensor& weight,
                     const at::Tensor& bias, float eps, float weight_offset = 0);

struct NormGradients {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
};

// `sum_gradient`, if defined, is what the sum's other users give it.
NormGradients NormalizeBackward(const at::Tensor& gradient, const at::Tensor& sum_gradient,
                                const at::Tensor& sum, const at::Tensor& weight,
                                const at::Tensor& moments, bool has_bias, float weight_offset = 0);

// unit(input). If `gated`, it is unit(the first half of each row) times the second half.
at::Tensor Activate(SigmoidUnit unit, bool gated, const at::Tensor& input);

// Returns the input's gradient. `output`, if defined, gets what Activate() gave.
at::Tensor ActivateBackward(SigmoidUnit unit, bool gated, const at::Tensor& gradient,
                            const at::Tensor& input, const at::Tensor& output);

// Rotates element i of each head with element i + width / 2. `heads` and `output` are [tokens,
// heads, width], may have gaps between tokens, and may be the same. `cos_sin` is fp32 [tokens,
// width]: a token's cosines, and then its sines. Backward is the inverse.
void Rotate(const at::Tensor& output, const at::Tensor& heads, const at::Tensor& cos_sin,
            bool inverse);

// An embedding's gradient: adds terms[i] to table[rows[i]], unless that is `skipped_row`. A row's
// terms are summed in their order, and it is rounded once, to the same bits on any device.
void AddRows(const at::Tensor& table, const at::Tensor& terms, std::span<const int64_t> rows,
             int64_t skipped_row);

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_LAYER_KERNELS_H_
