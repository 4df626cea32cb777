// Which backend a tensor's device has.

#ifndef ZEROD_ENGINE_KERNELS_BACKENDS_H_
#define ZEROD_ENGINE_KERNELS_BACKENDS_H_

#include <c10/core/Device.h>

#include <memory>

#include "engine/kernels/backend.h"

namespace zerod::kernels {

// A backend serves one call, since it may hold the device's current stream.
std::unique_ptr<Backend> BackendFor(c10::Device device);

using BackendFactory = std::unique_ptr<Backend> (*)(c10::Device device);

// For a device that is a test's double. Null puts back the build's own.
void SubstituteBackend(c10::DeviceType type, BackendFactory factory);

// The build picks the file that has this.
std::unique_ptr<Backend> MakeGpuBackend(c10::Device device);

}  // namespace zerod::kernels

#endif  // ZEROD_ENGINE_KERNELS_BACKENDS_H_
