// The operators that LibTorch marks as private, and zerod calls by these names. Their tests are
// those of the attention and FP8 layers.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_OPERATORS_H_
#define ZEROD_ENGINE_TORCH_COMPAT_OPERATORS_H_

#include <ATen/ATen.h>

#include <tuple>

#include "engine/torch_compat/version.h"

namespace zerod {

// Of two FP8 matrices, each with a scale for all its elements. Returns `out`.
inline at::Tensor ScaledProduct(at::Tensor out, const at::Tensor& left, const at::Tensor& right,
                                const at::Tensor& left_scale, const at::Tensor& right_scale) {
  return at::_scaled_mm_out(out, left, right, left_scale, right_scale, {}, {}, out.scalar_type());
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
