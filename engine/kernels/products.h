// Matrix products. LibTorch's are up to 60 times slower in 16 bits than in fp32 on a CPU that has
// no instructions for the type. There these widen a tile at a time, and round the result once.

#ifndef ZEROD_ENGINE_KERNELS_PRODUCTS_H_
#define ZEROD_ENGINE_KERNELS_PRODUCTS_H_

#include <ATen/core/Tensor.h>

namespace zerod::kernels {

// Whether products of this tensor's type are better computed in fp32.
bool ShouldWiden(const at::Tensor& tensor);

// out = left × right, or with `add`, out += left × right. Autograd does not see it.
void MultiplyInto(at::Tensor out, const at::Tensor& left, const at::Tensor& right, bool add);

// left × right, plus `bias` on each row if that is defined. It can be differentiated.
at::Tensor Multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias = {});

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_PRODUCTS_H_
