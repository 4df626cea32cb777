// What device.cc needs of CUDA, besides ListGpus() and DescribeGpuLibraries().

#ifndef ZEROD_ENGINE_DEVICE_GPU_RUNTIME_H_
#define ZEROD_ENGINE_DEVICE_GPU_RUNTIME_H_

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <optional>
#include <string>

namespace zerod::gpu_runtime {

// On a page's boundary.
c10::DataPtr AllocatePinned(int64_t bytes, c10::Device device);
std::optional<std::string> StickyError(c10::Device device);

}  // namespace zerod::gpu_runtime

#endif  // ZEROD_ENGINE_DEVICE_GPU_RUNTIME_H_
