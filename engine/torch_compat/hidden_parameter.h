// A sharded parameter keeps its shape but has no memory. Hiding it makes any use an error, where
// there would otherwise be a crash:
//  - an operation on it meets a dispatch key whose only kernel throws;
//  - a view of it, or a reader of raw memory such as torch::save, meets a locked storage.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_HIDDEN_PARAMETER_H_
#define ZEROD_ENGINE_TORCH_COMPAT_HIDDEN_PARAMETER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

namespace zerod {

void Hide(const at::Tensor& parameter);
void Show(const at::Tensor& parameter);
bool IsHidden(const at::Tensor& parameter);

// Makes any access to the storage's memory throw an error that names `owner`.
void Lock(const c10::Storage& storage, const std::string& owner);
// Unlocks it, and points it at the memory of `buffer`, which it does not own.
void Unlock(const c10::Storage& storage, const at::Tensor& buffer);

// Makes `parameter` a contiguous view into `storage`, which need not have memory yet.
void PointAt(const at::Tensor& parameter, const c10::Storage& storage, at::ScalarType dtype,
             at::IntArrayRef shape, int64_t offset);

// The same for all aliases of a storage, whether or not it has memory.
inline const void* StorageId(const c10::Storage& storage) { return storage.unsafeGetStorageImpl(); }

// A storage with no memory. It owns `context`.
c10::Storage EmptyStorage(at::Device device, void* context = nullptr,
                          c10::DeleterFnPtr deleter = nullptr);

// That context, even while the storage is locked. Null if the storage has another deleter.
void* StorageContext(const c10::Storage& storage, c10::DeleterFnPtr deleter);

}  // namespace zerod

#endif  // ZEROD_ENGINE_TORCH_COMPAT_HIDDEN_PARAMETER_H_
