// A GPU's attention over examples of different lengths.

#ifndef ZEROD_ENGINE_NN_PACKED_ATTENTION_H_
#define ZEROD_ENGINE_NN_PACKED_ATTENTION_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace zerod {

// Whether PackedAttention() takes these queries: 16 bits on a GPU, with heads of a width that has a
// backward on every card.
bool CanPackAttention(const at::Tensor& queries);

// Causal attention within each of several examples that lie end to end, in one call of LibTorch's
// flash kernel. Tensors are [tokens, heads, width], and keys and values may have fewer heads. A
// query sees `window` tokens, its own among them; 0 is all.
at::Tensor PackedAttention(const at::Tensor& queries, const at::Tensor& keys,
                           const at::Tensor& values, std::span<const int64_t> lengths,
                           int64_t window, double scale, double dropout);

}  // namespace zerod

#endif  // ZEROD_ENGINE_NN_PACKED_ATTENTION_H_
