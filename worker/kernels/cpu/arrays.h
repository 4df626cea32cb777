// From tensors to the raw arrays of the loops, with checks. An undefined tensor gives null.

#ifndef ZEROD_WORKER_KERNELS_CPU_ARRAYS_H_
#define ZEROD_WORKER_KERNELS_CPU_ARRAYS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "core/config.h"

#ifndef _OPENMP
#error "at::parallel_for uses one thread unless this file is compiled with OpenMP"
#endif

namespace zerod::kernels {

inline Precision TypeOf(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kBFloat16) return Precision::kBf16;
  if (tensor.scalar_type() == at::kHalf) return Precision::kFp16;
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, "no kernel for ", tensor.dtype());
  return Precision::kFp32;
}

inline void* Data(const at::Tensor& tensor, int64_t numel) {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous() && tensor.numel() == numel);
  return tensor.data_ptr();
}

inline float* Floats(const at::Tensor& tensor, int64_t numel) {
  TORCH_CHECK(!tensor.defined() || tensor.scalar_type() == at::kFloat);
  return static_cast<float*>(Data(tensor, numel));
}

}  // namespace zerod::kernels

#endif  // ZEROD_WORKER_KERNELS_CPU_ARRAYS_H_
