// From tensors to a backend's raw arrays.

#ifndef ZEROD_ENGINE_KERNELS_CALL_H_
#define ZEROD_ENGINE_KERNELS_CALL_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

#include "engine/kernels/backends.h"

namespace zerod::kernels {

inline Element TypeOf(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kBFloat16) return Element::kBf16;
  if (tensor.scalar_type() == at::kHalf) return Element::kFp16;
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, "no kernel for ", tensor.dtype());
  return Element::kFp32;
}

// One call of a kernel, on the device of its first tensor. It turns tensors into raw arrays, with
// checks; an undefined tensor gives null.
class Call {
 public:
  explicit Call(const at::Tensor& first) : device_(first.device()), backend_(BackendFor(device_)) {}

  const Backend* operator->() const { return backend_.get(); }

  void* Data(const at::Tensor& tensor, at::ScalarType type, int64_t numel) const {
    if (!tensor.defined()) return nullptr;
    TORCH_CHECK(tensor.device() == device_ && tensor.scalar_type() == type &&
                    tensor.is_contiguous() && tensor.numel() == numel,
                "a kernel needs ", numel, " contiguous elements of ", type, " on ", device_,
                ", and was given ", tensor.sizes(), " with strides ", tensor.strides(), " of ",
                tensor.scalar_type(), " on ", tensor.device());
    return tensor.data_ptr();
  }
  float* Floats(const at::Tensor& tensor, int64_t numel) const {
    return static_cast<float*>(Data(tensor, at::kFloat, numel));
  }
  int64_t* Integers(const at::Tensor& tensor, int64_t numel) const {
    return static_cast<int64_t*>(Data(tensor, at::kLong, numel));
  }

 private:
  at::Device device_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_CALL_H_
