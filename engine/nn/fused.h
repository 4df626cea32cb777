// Fused layers for autograd; engine/kernels/layer_kernels.h describes the first three. They keep no
// intermediate result for backward, and have no second derivative.

#ifndef ZEROD_ENGINE_NN_FUSED_H_
#define ZEROD_ENGINE_NN_FUSED_H_

#include <ATen/core/Tensor.h>

#include <optional>

#include "engine/kernels/sigmoid_unit.h"

namespace zerod::fused {

at::Tensor Normalize(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     double eps);
at::Tensor Activate(kernels::SigmoidUnit unit, const at::Tensor& input, const at::Tensor& factor);
at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& cos_sin);

// A CPU's flash attention in fp32, on 16-bit tensors of [examples, heads, tokens, width]. `mask` is
// true where a query may look; with none, it is causal.
at::Tensor WidenedAttention(const at::Tensor& queries, const at::Tensor& keys,
                            const at::Tensor& values, const std::optional<at::Tensor>& mask,
                            double scale);

}  // namespace zerod::fused

#endif  // ZEROD_ENGINE_NN_FUSED_H_
