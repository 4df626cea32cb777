#include "tests/engine/support/emulator/backend.h"

#include "engine/kernels/cuda/backend.h"

namespace zerod::emulator {

std::unique_ptr<kernels::Backend> MakeBackend(int64_t most_blocks) {
  return std::make_unique<kernels::cuda::CudaBackend>(
      kernels::cuda::Queue{.most_blocks = most_blocks});
}

}  // namespace zerod::emulator
