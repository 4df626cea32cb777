#include "engine/nn/packed_attention.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "engine/kernels/upload.h"
#include "engine/torch_compat/operators.h"

namespace zerod {
namespace {

constexpr int64_t kWidthMultiple = 8;
constexpr int64_t kWidest = 192;

// Zeros add nothing to a score.
at::Tensor Padded(const at::Tensor& heads) {
  const int64_t extra = heads.size(2) % kWidthMultiple;
  return extra == 0 ? heads : at::constant_pad_nd(heads, {0, kWidthMultiple - extra});
}

}  // namespace

bool CanPackAttention(const at::Tensor& queries) {
  return !queries.is_cpu() && queries.element_size() == 2 && queries.size(2) <= kWidest;
}

at::Tensor PackedAttention(const at::Tensor& queries, const at::Tensor& keys,
                           const at::Tensor& values, std::span<const int64_t> lengths,
                           int64_t window, double scale, double dropout) {
  std::vector<int32_t> bounds = {0};
  for (const int64_t length : lengths) {
    bounds.push_back(c10::checked_convert<int32_t>(bounds.back() + length, "a count of tokens"));
  }
  TORCH_CHECK(!lengths.empty() && bounds.back() == queries.size(0), "examples of ", bounds.back(),
              " tokens in all do not match queries of ", queries.size(0));
  const at::Tensor starts = kernels::Upload<int32_t>(bounds, queries.device());
  const int64_t longest = std::ranges::max(lengths);
  const at::Tensor output = VarlenFlashAttention(Padded(queries), Padded(keys), Padded(values),
                                                 starts, longest, dropout, scale, window);
  return output.sizes() == queries.sizes() ? output : output.narrow(2, 0, queries.size(2));
}

}  // namespace zerod
