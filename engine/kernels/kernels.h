// The fused kernels. Each runs where its tensors are: on a CPU at once, and on a GPU in the current
// stream. None makes the host wait, so what one finds out is left in a tensor beside its inputs.
//
// Flat tensors are contiguous, and a whole number of blocks long, so there is no tail to round
// differently. No result depends on the number of threads, and only CrossEntropy() on the device.

#ifndef ZEROD_ENGINE_KERNELS_KERNELS_H_
#define ZEROD_ENGINE_KERNELS_KERNELS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "core/exact_sum.h"
#include "core/shard_layout.h"
#include "engine/kernels/findings.h"
#include "engine/kernels/fp8_scale.h"
#include "engine/kernels/update_rule.h"

namespace zerod::kernels {

// sum = ((sum + sources[0]) + sources[1]) + ..., in fp32; if `overwrite`, without the first term.
// The sources are of one floating type, and `sum` may be one of them.
//
// `fault`, if defined, is one int64 that starts as 0. It keeps the first place where a source is
// not finite, of all the calls that were given it: the lowest index, and there the lowest source.
void AddInOrder(const at::Tensor& sum, std::span<const at::Tensor> sources, bool overwrite,
                const at::Tensor& fault = {});

struct NonFinite {
  int source = 0;
  int64_t index = 0;
};

// From a `fault` tensor's value.
std::optional<NonFinite> ReadFault(int64_t fault);

// Adds the squares of `values` to `squares`, which is kSquareWords int64s that start as 0:
// each block in doubles in a fixed order, and the blocks exactly. An Inf or NaN makes the sum
// non-finite, so this is the finite check too.
void AddSquares(const at::Tensor& values, const at::Tensor& squares);

// From a `squares` tensor, or a copy of it, in host memory.
ExactSum ReadSquares(const at::Tensor& squares);

// See packed_moments.h. Zeros are moments of zero.
struct PackedMoments {
  at::Tensor codes;  // An int16 for each element.
  at::Tensor tops;   // An int32 for each block.
};

// On a CPU, to and from flat fp32 tensors.
void PackMoments(const at::Tensor& first, const at::Tensor& second, const PackedMoments& out);
std::pair<at::Tensor, at::Tensor> UnpackMoments(const PackedMoments& packed);

struct UpdateTensors {
  at::Tensor gradient;  // Of any floating type.
  at::Tensor master;
  at::Tensor first_moment;   // Or SGD's momentum. Undefined if the rule has none.
  at::Tensor second_moment;  // Undefined if the rule has none.
  at::Tensor weights;        // Gets the new master, rounded to its type. May be undefined.
  PackedMoments packed;      // Adam's, in place of the two above.
};

// Unscales, clips, updates and casts in one pass.
void Update(const UpdateRule& rule, const UpdateTensors& tensors);

// `packed` is Nf4Bytes() bytes. The first is for a CPU only, and takes fp32.
void RoundToNf4(const at::Tensor& values, const at::Tensor& packed);
void WidenNf4(const at::Tensor& packed, const at::Tensor& values);

// Returns each row's cross-entropy, in fp32. `logits` is [rows, classes], of any size, and there
// may be gaps between its rows. If `gradient_scale` (one fp32) is defined, `logits` is replaced
// with the gradient of that multiple of the losses' sum. A target that is no class is an error on a
// CPU, and gives NaN on a GPU.
at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                        const at::Tensor& gradient_scale = {});

// A GPU's scaled product reads both sides along the dimension that it sums, so a matrix may be
// wanted either way round. A CPU gives `values` alone, whatever is asked for.
struct Fp8Layouts {
  bool values = true;
  bool transposed = false;
};

struct RoundedToFp8 {
  at::Tensor values;      // Of the FP8 type. On a CPU its numbers are held in fp32.
  at::Tensor transposed;  // Its rows are padded with zeros to a multiple of kFp8Alignment.
  at::Tensor
      inverse_scale;   // An fp32 scalar, like the next. Both are NaN if any input is not finite.
  at::Tensor maximum;  // The largest magnitude before scaling.
};

// Rounds a contiguous matrix of any size to E4M3 or E5M2, with saturation. It is first scaled so
// that `past_maximum`, or its own maximum if that is 0, becomes the type's largest number.
// `findings` is a row of NewFp8Findings(), of which the two scalars are views.
RoundedToFp8 RoundToFp8(const at::Tensor& matrix, float past_maximum, at::ScalarType fp8_type,
                        Fp8Layouts layouts, const at::Tensor& findings);

// With a row for each of so many casts, so that one launch clears them all.
at::Tensor NewFp8Findings(int64_t casts, at::Device device);
// The maximum of each row, or of the one.
inline at::Tensor Fp8Maxima(const at::Tensor& findings) { return findings.select(-1, 1); }

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_KERNELS_H_
