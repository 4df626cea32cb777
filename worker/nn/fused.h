// The layers of worker/kernels/layer_kernels.h, for autograd. They keep only their inputs for
// backward, and have no second derivative.

#ifndef ZEROD_WORKER_NN_FUSED_H_
#define ZEROD_WORKER_NN_FUSED_H_

#include <ATen/core/Tensor.h>

#include "worker/kernels/sigmoid_unit.h"

namespace zerod::fused {

at::Tensor Normalize(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     double eps);
at::Tensor Activate(kernels::SigmoidUnit unit, const at::Tensor& input, const at::Tensor& factor);
at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& turns);

}  // namespace zerod::fused

#endif  // ZEROD_WORKER_NN_FUSED_H_
