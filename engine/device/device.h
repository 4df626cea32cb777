// The seam to the device. Every function takes the CPU too, so callers have one code path. The
// build picks cuda.cc or no_cuda.cc for what needs CUDA's headers.

#ifndef ZEROD_ENGINE_DEVICE_DEVICE_H_
#define ZEROD_ENGINE_DEVICE_DEVICE_H_

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>

#include "host/gpu.h"

namespace zerod {

// Those that this process can use. It makes no context on any, and so takes none of their memory.
GpuList ListGpus();

// `requested` is auto, cpu, cuda or cuda:N. Without a number, a machine's ranks take its GPUs in
// turn. Throws UsageError if a GPU is asked for and there is none.
c10::Device ChooseDevice(std::string_view requested, int local_rank, const GpuList& list);
c10::Device ChooseDevice(std::string_view requested, int local_rank = 0);

// Makes it the calling thread's current device.
void UseDevice(c10::Device device);
// Returns when every stream's work is done.
void Synchronize(c10::Device device);

// "cpu", or "cuda:0 (NVIDIA H100 80GB HBM3, capability 9.0, 79.2 GiB)".
std::string DescribeDevice(c10::Device device);
// "CUDA 13.0, driver for CUDA 13.1, NCCL 2.29.3". Empty in a build without CUDA.
std::string DescribeGpuLibraries();

// A flat tensor of bytes in host memory, on a 256-byte boundary, that `device` copies to and from
// while the host goes on. It is for buffers that last: its size is not rounded up to a power of
// two, as that of LibTorch's pinned tensors is, but freeing it waits for the device.
at::Tensor AllocatePinned(int64_t bytes, c10::Device device);

// From now on, the libraries' operations on `device` give the same bits every time, and one that
// cannot is an error. It holds for the whole process. Those on a CPU need nothing.
void MakeDeterministic(c10::Device device);

// For a CPU, `total` and `free` are the host's, and the rest is the process's resident memory.
struct DeviceMemory {
  int64_t total = 0;
  int64_t free = 0;       // What no process has taken.
  int64_t allocated = 0;  // In this process's tensors.
  int64_t reserved = 0;   // Those, and what its allocator keeps for later.
  int64_t peak_allocated = 0;
  int64_t peak_reserved = 0;
};

DeviceMemory MeasureMemory(c10::Device device);
// A CPU's peak stays.
void ResetPeakMemory(c10::Device device);

// Of the host or of a device, in LibTorch, cuBLAS or NCCL.
bool IsOutOfMemory(const std::exception& error);
// An error that has spoilt the device for this process, such as a kernel's bad address. Only a new
// process gets over it. It never waits.
std::optional<std::string> StickyError(c10::Device device);

}  // namespace zerod

#endif  // ZEROD_ENGINE_DEVICE_DEVICE_H_
