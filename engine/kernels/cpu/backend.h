#ifndef ZEROD_ENGINE_KERNELS_CPU_BACKEND_H_
#define ZEROD_ENGINE_KERNELS_CPU_BACKEND_H_

#include <memory>

#include "engine/kernels/backend.h"

namespace zerod::kernels::cpu {

// Shares the vector loops among LibTorch's threads.
std::unique_ptr<Backend> MakeBackend();

}  // namespace zerod::kernels::cpu

#endif  // ZEROD_ENGINE_KERNELS_CPU_BACKEND_H_
