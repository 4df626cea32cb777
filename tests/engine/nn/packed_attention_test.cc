// LibTorch's flash kernel for packed examples exists only on a GPU. Here a stand-in that keeps its
// contract is registered for the CPU, to check what it is asked.

#include "engine/nn/packed_attention.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <cmath>
#include <optional>
#include <tuple>
#include <vector>

#include "models/lm/layers.h"
#include "tests/engine/support/ranks.h"

namespace zerod {
namespace {

using Optional = const std::optional<at::Tensor>&;

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor> Flash(
    const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values, Optional starts,
    Optional key_starts, int64_t longest, int64_t longest_keys, double /*dropout*/, bool is_causal,
    bool /*debug*/, std::optional<double> scale, std::optional<int64_t> left,
    std::optional<int64_t> /*right*/, Optional /*used*/, Optional /*slopes*/) {
  TORCH_CHECK(queries.size(2) % 8 == 0 && is_causal && starts->scalar_type() == at::kInt);
  TORCH_CHECK(starts->equal(*key_starts) && longest == longest_keys);
  TORCH_CHECK(starts->diff().max().item<int64_t>() == longest);
  const at::Tensor tokens = at::arange(queries.size(0), at::kInt);
  const at::Tensor example = at::bucketize(tokens, *starts, false, /*right=*/true);
  const at::Tensor behind = tokens.unsqueeze(1) - tokens;
  at::Tensor seen = (example.unsqueeze(1) == example) & (behind >= 0);
  if (left.value_or(-1) >= 0) seen &= behind <= *left;
  const auto heads = [&](const at::Tensor& tensor) {
    return tensor.repeat_interleave(queries.size(1) / tensor.size(1), 1).transpose(0, 1);
  };
  const at::Tensor scores = heads(queries).matmul(heads(keys).mT()) * scale.value();
  const at::Tensor output = scores.masked_fill(~seen, -INFINITY).softmax(-1).matmul(heads(values));
  return {output.transpose(0, 1).contiguous(), {}, {}, {}, {}};
}

TEST(PackedAttention, AsksTheFlashKernelForWhatTheCpuComputes) {
  torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  library.impl("_flash_attention_forward", Flash);
  at::manual_seed(1);
  const Examples examples{{5, 1, 9, 9, 2}};
  for (const int64_t width : {6, 16}) {
    const at::Tensor queries = at::randn({26, 4, width});
    const at::Tensor keys = at::randn({26, 2, width});
    const at::Tensor values = at::randn({26, 2, width});
    for (const int64_t window : {0, 1, 4, 100}) {
      EXPECT_TRUE(
          Near(PackedAttention(queries, keys, values, examples.lengths, window, 0.3, 0).flatten(1),
               CausalAttention(queries, keys, values, examples, {0.3, 0, window}), 1e-5))
          << width << " wide, in a window of " << window;
    }
    EXPECT_TRUE(Throws([&] { PackedAttention(queries, keys, values, {{5, 20}}, 0, 1, 0); },
                       {"examples of 25 tokens"}));
  }
}

}  // namespace
}  // namespace zerod
