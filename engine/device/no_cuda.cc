#include "engine/device/device.h"
#include "engine/device/gpu_runtime.h"
#include "engine/device/nccl.h"
#include "zerod/error.h"

namespace zerod {
namespace {

constexpr char kNoCuda[] =
    "this build has no CUDA (./zerod builds with it where it finds an NVIDIA driver, 580 or later)";

}  // namespace

GpuList ListGpus() { return {.why_none = kNoCuda}; }

std::string DescribeGpuLibraries() { return ""; }

c10::DataPtr gpu_runtime::AllocatePinned(int64_t /*bytes*/, c10::Device /*device*/) {
  throw UsageError(kNoCuda);
}

std::optional<std::string> gpu_runtime::StickyError(c10::Device /*device*/) { return kNoCuda; }

c10::intrusive_ptr<c10d::Backend> ConnectNccl(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                              int /*rank*/, int /*size*/, c10::Device /*device*/,
                                              std::chrono::milliseconds /*timeout*/) {
  throw UsageError(kNoCuda);
}

}  // namespace zerod
