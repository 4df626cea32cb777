#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "engine/device/device.h"
#include "engine/device/gpu_runtime.h"
#include "zerod/error.h"

namespace zerod {
namespace {

std::string Version(int number) { return absl::StrCat(number / 1000, ".", number % 1000 / 10); }

// The newest CUDA that the driver serves, or 0 if there is no driver.
int DriverVersion() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

GpuList None(cudaError_t error) {
  cudaGetLastError();  // Or LibTorch would blame its next call.
  if (error == cudaErrorNoDevice) return {.why_none = "the NVIDIA driver shows no GPU"};
  if (DriverVersion() == 0) return {.why_none = "there is no NVIDIA driver"};
  if (error != cudaErrorInsufficientDriver) {
    return {.why_none = absl::StrCat("CUDA cannot start: ", cudaGetErrorString(error))};
  }
  return {.why_none = absl::StrCat("the NVIDIA driver is too old: it is for CUDA ",
                                   Version(DriverVersion()), ", and this build is for CUDA ",
                                   Version(CUDART_VERSION))};
}

}  // namespace

GpuList ListGpus() {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return None(error);
  }
  if (count == 0) return None(cudaErrorNoDevice);
  GpuList list;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp card{};
    if (const cudaError_t error = cudaGetDeviceProperties(&card, index); error != cudaSuccess) {
      return None(error);
    }
    Gpu gpu{.name = card.name,
            .uuid = absl::BytesToHexString({card.uuid.bytes, sizeof card.uuid.bytes}),
            .capability = card.major * 10 + card.minor,
            .multiprocessors = card.multiProcessorCount,
            .memory_bytes = static_cast<int64_t>(card.totalGlobalMem)};
    // Leaving it out would change the others' numbers.
    if (gpu.capability < kLeastCapability) {
      return {.why_none = absl::StrFormat(
                  "GPU %d (%s) has compute capability %d.%d, and zerod needs %.1f.%s", index,
                  gpu.name, card.major, card.minor, kLeastCapability / 10.0,
                  count > 1 ? " Leave it out of CUDA_VISIBLE_DEVICES" : " Use a newer one")};
    }
    list.gpus.push_back(std::move(gpu));
  }
  return list;
}

std::string DescribeGpuLibraries() {
  int nccl = 0;
  ncclGetVersion(&nccl);
  const int driver = DriverVersion();
  return absl::StrFormat("CUDA %s, %s, NCCL %d.%d.%d", Version(CUDART_VERSION),
                         driver == 0 ? "no driver" : "driver for CUDA " + Version(driver),
                         nccl / 10000, nccl / 100 % 100, nccl % 100);
}

c10::DataPtr gpu_runtime::AllocatePinned(int64_t bytes, c10::Device device) {
  const c10::cuda::CUDAGuard current(device);
  void* data = nullptr;
  // CUDA carves small blocks out of larger ones, with no promise of alignment.
  constexpr int64_t kAlignment = 4096;
  const cudaError_t error = cudaHostAlloc(&data, bytes + kAlignment, cudaHostAllocPortable);
  if (error == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw Error(absl::StrCat("out of memory: cannot pin ", bytes, " bytes of the host's"));
  }
  C10_CUDA_CHECK(error);
  char* const start =
      static_cast<char*>(data) + (-reinterpret_cast<intptr_t>(data) & (kAlignment - 1));
  return {start, data, [](void* block) { cudaFreeHost(block); }, c10::kCPU};
}

// Such an error comes back from every call, even after it has been cleared.
std::optional<std::string> gpu_runtime::StickyError(c10::Device device) {
  cudaGetLastError();
  int before = 0;
  cudaError_t error = cudaGetDevice(&before);
  const bool other = error == cudaSuccess && device.has_index() && device.index() != before;
  if (other) error = cudaSetDevice(device.index());
  if (error == cudaSuccess) error = cudaStreamQuery(nullptr);
  if (other) cudaSetDevice(before);
  cudaGetLastError();
  if (error == cudaSuccess || error == cudaErrorNotReady) return std::nullopt;
  return cudaGetErrorString(error);
}

}  // namespace zerod
