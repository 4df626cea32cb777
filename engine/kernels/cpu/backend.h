#ifndef ZEROD_ENGINE_KERNELS_CPU_BACKEND_H_
#define ZEROD_ENGINE_KERNELS_CPU_BACKEND_H_

#include <memory>

#include "engine/kernels/backend.h"

namespace zerod::kernels::cpu {

// Shares the vector loops among LibTorch's threads.
std::unique_ptr<Backend> MakeBackend();

// Only loading and saving need these, so no other device has them. The first two convert between
// `first` and `second`, and `codes` and `tops`.
void PackMoments(const UpdateArrays& arrays);
void UnpackMoments(const UpdateArrays& arrays);
void RoundToNf4(const Nf4Arrays& arrays);

}  // namespace zerod::kernels::cpu

#endif  // ZEROD_ENGINE_KERNELS_CPU_BACKEND_H_
