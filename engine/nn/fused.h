// Fused layers for autograd; engine/kernels/layer_kernels.h and attention.h describe them. They
// keep no intermediate result for backward, and have no second derivative.

#ifndef ZEROD_ENGINE_NN_FUSED_H_
#define ZEROD_ENGINE_NN_FUSED_H_

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "engine/kernels/attention.h"
#include "engine/kernels/sigmoid_unit.h"

namespace zerod::fused {

struct Normalized {
  at::Tensor output;
  // input + addend. Use it even if there is no addend: backward then adds its gradient to the
  // output's in the same pass.
  at::Tensor sum;
};

// `addend` and `bias` may be undefined. The scale is `weight + weight_offset`.
Normalized Normalize(const at::Tensor& input, const at::Tensor& addend, const at::Tensor& weight,
                     const at::Tensor& bias, double eps, double weight_offset = 0);

// If the result is forgotten, it comes back: see recomputed_input.h.
at::Tensor Activate(kernels::SigmoidUnit unit, bool gated, const at::Tensor& input);

at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& cos_sin);
// Splits [tokens, heads, width] into views of its queries, keys and values, and rotates the first
// two in place. So `heads` must have no other user.
kernels::AttentionInputs SplitAndRotate(const at::Tensor& heads, int64_t key_heads,
                                        const at::Tensor& cos_sin);

// On a CPU.
at::Tensor Attend(const kernels::AttentionInputs& inputs,
                  const kernels::AttentionSettings& settings);

}  // namespace zerod::fused

#endif  // ZEROD_ENGINE_NN_FUSED_H_
