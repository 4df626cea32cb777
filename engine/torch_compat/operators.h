// The operators that LibTorch marks as private, and zerod calls by these names. Their tests are
// those of the attention and FP8 layers.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_OPERATORS_H_
#define ZEROD_ENGINE_TORCH_COMPAT_OPERATORS_H_

#include <ATen/ATen.h>

#include <optional>
#include <tuple>

#include "engine/torch_compat/version.h"

namespace zerod {

// Of two FP8 matrices, each with a scale for all its elements.
inline at::Tensor ScaledProduct(const at::Tensor& left, const at::Tensor& right,
                                const at::Tensor& left_scale, const at::Tensor& right_scale,
                                at::ScalarType type) {
  return at::_scaled_mm(left, right, left_scale, right_scale, {}, {}, type);
}

// Causal if there is no `mask`. Returns the output, and each query's log-sum-exp.
inline std::tuple<at::Tensor, at::Tensor> CpuFlashAttention(const at::Tensor& queries,
                                                            const at::Tensor& keys,
                                                            const at::Tensor& values,
                                                            const std::optional<at::Tensor>& mask,
                                                            double scale) {
  return at::_scaled_dot_product_flash_attention_for_cpu(queries, keys, values, 0,
                                                         /*is_causal=*/!mask, mask, scale);
}

// Returns the gradients of the queries, keys and values.
inline std::tuple<at::Tensor, at::Tensor, at::Tensor> CpuFlashAttentionBackward(
    const at::Tensor& gradient, const at::Tensor& queries, const at::Tensor& keys,
    const at::Tensor& values, const at::Tensor& output, const at::Tensor& log_sums,
    const std::optional<at::Tensor>& mask, double scale) {
  return at::_scaled_dot_product_flash_attention_for_cpu_backward(
      gradient, queries, keys, values, output, log_sums, 0, /*is_causal=*/!mask, mask, scale);
}

// On a GPU: causal attention within each example. `starts` has their first tokens, and the end.
inline at::Tensor VarlenFlashAttention(const at::Tensor& queries, const at::Tensor& keys,
                                       const at::Tensor& values, const at::Tensor& starts,
                                       int64_t longest, double dropout, double scale,
                                       int64_t window) {
  // The window's sides count the other tokens, and -1 is no limit. Naming the right side also keeps
  // examples of one token, such as an idle rank's, off the kernel's shortcut for decoding.
  return std::get<0>(
      at::_flash_attention_forward(queries, keys, values, starts, starts, longest, longest, dropout,
                                   /*is_causal=*/true, /*return_debug_mask=*/false, scale,
                                   /*window_size_left=*/window - 1, /*window_size_right=*/0));
}

}  // namespace zerod

#endif  // ZEROD_ENGINE_TORCH_COMPAT_OPERATORS_H_
