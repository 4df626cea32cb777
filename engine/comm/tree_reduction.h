// An all-reduce of a small tensor in host memory, in which a rank sends at most three messages,
// however many ranks there are.
//
// Ranks 0 and 1 are the roots of two binary trees. Values go up, the roots exchange theirs, and the
// result goes down. A leaf sends at once, and the others pass things on only inside Wait().

#ifndef ZEROD_ENGINE_COMM_TREE_REDUCTION_H_
#define ZEROD_ENGINE_COMM_TREE_REDUCTION_H_

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

#include "engine/comm/transport.h"

namespace zerod {

// Merges `other` into `value`. The order and the grouping must not matter.
using Combine = std::function<void(const at::Tensor& value, const at::Tensor& other)>;

// Waiting leaves the result in `value`, which is contiguous. The news of a lost rank travels as a
// value does, so every rank that is left throws the error that names it. Reductions of one `tag`
// must be waited for in order.
std::unique_ptr<Transfer> StartTreeReduction(Transport& transport, const at::Tensor& value,
                                             Combine combine, int tag);

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_TREE_REDUCTION_H_
