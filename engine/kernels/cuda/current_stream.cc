#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "engine/kernels/backends.h"
#include "engine/kernels/cuda/backend.h"

namespace zerod::kernels {
namespace {

class InCurrentStream : public cuda::CudaBackend {
 public:
  explicit InCurrentStream(c10::Device device)
      : CudaBackend({c10::cuda::getCurrentCUDAStream(device.index()).stream()}), guard_(device) {}

 private:
  c10::cuda::CUDAGuard guard_;
};

}  // namespace

std::unique_ptr<Backend> MakeGpuBackend(c10::Device device) {
  TORCH_CHECK(device.is_cuda(), "zerod has no kernels for ", device);
  return std::make_unique<InCurrentStream>(device);
}

}  // namespace zerod::kernels
