// What zerod needs to know of functorch's transforms: grad, vmap and the like.
// The tests of zerod::Linear under them check these.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_FUNCTORCH_H_
#define ZEROD_ENGINE_TORCH_COMPAT_FUNCTORCH_H_

#include <ATen/core/Tensor.h>

#include <vector>

#include "engine/torch_compat/version.h"

namespace zerod {

bool InsideTransform();

// A tensor, and those that transforms have wrapped in it, outermost first.
std::vector<at::Tensor> UnwrapTransforms(const at::Tensor& tensor);

}  // namespace zerod

#endif  // ZEROD_ENGINE_TORCH_COMPAT_FUNCTORCH_H_
