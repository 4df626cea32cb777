// Matrix products. They are LibTorch's on a GPU, and on a CPU for which its libraries are tuned.
// zerod has a kernel of its own for the rest:
//  - 16 bits on a CPU with no instructions for the type, where LibTorch is up to 60 times slower
//    than in fp32. The kernel widens as it packs, and rounds the result once;
//  - fp32 on AMD's CPUs, where MKL is well below the peak.

#ifndef ZEROD_ENGINE_KERNELS_PRODUCTS_H_
#define ZEROD_ENGINE_KERNELS_PRODUCTS_H_

#include <ATen/core/Tensor.h>

namespace zerod::kernels {

// Whether products of this tensor's type, on its device, go to zerod's kernel.
bool HasOwnProduct(const at::Tensor& tensor);

// In both, `right` is taken as if cast to the type of `left`. On a CPU, a 16-bit `right` beside an
// fp32 `left` is not copied for that.

// out = left × right, or with `add`, out += left × right. Autograd does not see it.
void MultiplyInto(at::Tensor out, const at::Tensor& left, const at::Tensor& right, bool add);

// left × right, plus `bias` on each row if that is defined. It can be differentiated.
at::Tensor Multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias = {});

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_PRODUCTS_H_
