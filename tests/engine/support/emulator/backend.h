#ifndef ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_BACKEND_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_BACKEND_H_

#include <cstdint>
#include <memory>

#include "engine/kernels/backend.h"

namespace zerod::emulator {

// The CUDA kernels, for host memory, in grids of at most `most_blocks`.
std::unique_ptr<kernels::Backend> MakeBackend(int64_t most_blocks);

}  // namespace zerod::emulator

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_EMULATOR_BACKEND_H_
