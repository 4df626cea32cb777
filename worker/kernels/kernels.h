// The fused kernels. The build picks the files that implement them for its device.
//
// Flat tensors are contiguous, and a whole number of blocks long, so there is no tail to round
// differently. No result depends on the number of threads.

#ifndef ZEROD_WORKER_KERNELS_KERNELS_H_
#define ZEROD_WORKER_KERNELS_KERNELS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>

#include "core/exact_sum.h"
#include "core/shard_layout.h"
#include "worker/kernels/update_rule.h"

namespace zerod::kernels {

struct NonFinite {
  int source = 0;
  int64_t index = 0;
};

// sum = ((sum + sources[0]) + sources[1]) + ..., in fp32; if `overwrite`, without the first term.
// The sources are of one floating type, and `sum` may be one of them. Returns the first place where
// a source is not finite.
std::optional<NonFinite> AddInOrder(const at::Tensor& sum, std::span<const at::Tensor> sources,
                                    bool overwrite);

// Adds the squares of `values` (fp32) to `sum`: each block in doubles in a fixed order, and the
// blocks exactly. An Inf or NaN makes `sum` non-finite, so this is the finite check too.
void AddSquares(const at::Tensor& values, ExactSum& sum);

struct UpdateTensors {
  at::Tensor gradient;
  at::Tensor master;
  at::Tensor first_moment;   // Or SGD's momentum. Undefined if the rule has none.
  at::Tensor second_moment;  // Undefined if the rule has none.
  at::Tensor weights;        // Gets the new master, rounded to its type. May be undefined.
};

// Unscales, clips, updates and casts in one pass.
void Update(const UpdateRule& rule, const UpdateTensors& tensors);

// Returns each row's cross-entropy, in fp32. With a `gradient_scale`, it also replaces `logits`
// ([rows, classes], of any length) with the gradient of that multiple of the losses' sum.
at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                        std::optional<float> gradient_scale);

inline float LargestFp8(at::ScalarType type) { return type == at::kFloat8_e4m3fn ? 448 : 57344; }

struct RoundedToFp8 {
  at::Tensor values;  // Numbers of the FP8 type, held in fp32.
  float maximum;      // The largest magnitude before scaling, or NaN if any is not finite.
};

// Scales a contiguous tensor of any length, and rounds it to E4M3 or E5M2, with saturation.
RoundedToFp8 RoundToFp8(const at::Tensor& tensor, float scale, at::ScalarType fp8_type);

}  // namespace zerod::kernels

#endif  // ZEROD_WORKER_KERNELS_KERNELS_H_
