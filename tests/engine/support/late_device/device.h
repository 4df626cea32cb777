// A device for LibTorch that behaves as a GPU does, and computes what the CPU does. Its work is
// queued in streams (queues.h), its tensors mix with no host tensor, queued work keeps no memory
// alive, and its allocator gives freed memory to the same stream again at once.

#ifndef ZEROD_TESTS_ENGINE_SUPPORT_LATE_DEVICE_DEVICE_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_LATE_DEVICE_DEVICE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace zerod::late {

inline const at::Device kDevice(at::kPrivateUse1, 0);

// If set, the device computes nothing and touches no memory, and the host reads zeros from it. This
// is told of each of LibTorch's operations, with the tensors that it reads and then those it
// writes.
inline void (*dry_run)(const std::string& name, const std::vector<at::Tensor>& tensors) = nullptr;

// For the whole process and for good, so call it in a child.
void InstallDevice();
// Part of that: the operations and the kernels.
void InstallOperations();

// Finishes all work, and fills all free memory with NaN, so that no run profits from the last.
void Restart(int laggard);
// All that the allocator would give to the current stream without growing, as tensors of bytes.
std::vector<at::Tensor> TakeFreeMemory();

// Bytes that turn to NaN when they are freed.
at::Tensor AllocatePinned(int64_t bytes);
bool IsPinned(const void* address);

// A CPU tensor over the same memory, which it does not keep alive.
at::Tensor Alias(const at::Tensor& tensor);

}  // namespace zerod::late

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_LATE_DEVICE_DEVICE_H_
