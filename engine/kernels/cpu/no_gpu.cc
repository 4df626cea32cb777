#include "engine/kernels/backends.h"

namespace zerod::kernels {

std::unique_ptr<Backend> MakeGpuBackend(c10::Device device) {
  TORCH_CHECK(false, "this build of zerod has no kernels for ", device);
}

}  // namespace zerod::kernels
