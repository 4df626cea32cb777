// A CPU's causal attention within each of several examples that lie end to end. It computes in
// fp32, for a block of queries at a time, and backward makes the scores and the dropout again.

#ifndef ZEROD_ENGINE_KERNELS_ATTENTION_H_
#define ZEROD_ENGINE_KERNELS_ATTENTION_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace zerod::kernels {

// Each is [tokens, heads, width], and a head's elements are contiguous. Keys and values may have
// fewer heads.
struct AttentionInputs {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
};

struct AttentionSettings {
  std::vector<int64_t> lengths;
  int64_t window = 0;  // How many tokens a query sees, its own among them. 0: all.
  double scale = 1;
  double dropout = 0;
  int64_t seed = 0;
};

at::Tensor Attend(const AttentionInputs& inputs, const AttentionSettings& settings);
AttentionInputs AttendBackward(const at::Tensor& gradient, const AttentionInputs& inputs,
                               const AttentionSettings& settings);

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_ATTENTION_H_
