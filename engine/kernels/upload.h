#ifndef ZEROD_ENGINE_KERNELS_UPLOAD_H_
#define ZEROD_ENGINE_KERNELS_UPLOAD_H_

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <span>

namespace zerod::kernels {

// A vector of `values` on `device`, with no wait. A plain copy to a GPU waits for all that is in
// the stream; this goes through pinned memory, which LibTorch keeps until the copy has run.
template <typename T>
at::Tensor Upload(std::span<const T> values, at::Device device) {
  const at::Tensor staged = at::empty(
      std::ssize(values), at::dtype(c10::CppTypeToScalarType<T>()).pinned_memory(!device.is_cpu()));
  std::ranges::copy(values, staged.mutable_data_ptr<T>());
  return staged.to(device, staged.scalar_type(), /*non_blocking=*/true);
}

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_UPLOAD_H_
