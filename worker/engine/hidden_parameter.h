// A sharded parameter keeps its shape but has no memory. Hiding it makes any use an error, where
// there would otherwise be a crash:
//  - an operation on it meets a dispatch key whose only kernel throws;
//  - a view that autograd saved meets a version counter that is off by one.

#ifndef ZEROD_WORKER_ENGINE_HIDDEN_PARAMETER_H_
#define ZEROD_WORKER_ENGINE_HIDDEN_PARAMETER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace zerod {

void Hide(const at::Tensor& parameter);
void Show(const at::Tensor& parameter);
bool IsHidden(const at::Tensor& parameter);

// The version that the parameter has when it is shown.
int64_t ShownVersion(const at::Tensor& parameter);

// Makes `parameter` a contiguous view into `storage`, which need not have memory yet.
void PointAt(const at::Tensor& parameter, const c10::Storage& storage, at::ScalarType dtype,
             int64_t offset);

// A storage with no memory. It owns `context`.
c10::Storage EmptyStorage(at::Device device, void* context = nullptr,
                          c10::DeleterFnPtr deleter = nullptr);

}  // namespace zerod

#endif  // ZEROD_WORKER_ENGINE_HIDDEN_PARAMETER_H_
