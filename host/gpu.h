// What is known of a machine's GPUs, for programs with and without LibTorch.

#ifndef ZEROD_HOST_GPU_H_
#define ZEROD_HOST_GPU_H_

#include <cstdint>
#include <string>
#include <vector>

#include "host/environment.h"

namespace zerod {

// Where a rank computes: auto, cpu, cuda or cuda:N. A worker sets it for its ranks.
inline constexpr char kDeviceVariable[] = "ZEROD_DEVICE";
inline constexpr char kVisibleGpusVariable[] = "CUDA_VISIBLE_DEVICES";

// In a rank or a task: the kind of device that its worker serves.
inline std::string WorkersDevice() { return FindVariable(kDeviceVariable).value_or("cpu"); }

// As major * 10 + minor. The kernels need bf16, which came with Ampere.
inline constexpr int kLeastCapability = 80;

struct Gpu {
  std::string name;
  std::string uuid;    // The same in every process, whatever its number there.
  int capability = 0;  // 90 for 9.0.
  int multiprocessors = 0;
  int64_t memory_bytes = 0;
};

struct GpuList {
  std::vector<Gpu> gpus;  // Number N is cuda:N.
  std::string why_none;   // If there are none: "this build has no CUDA", say.
};

}  // namespace zerod

#endif  // ZEROD_HOST_GPU_H_
