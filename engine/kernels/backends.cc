#include "engine/kernels/backends.h"

#include <array>
#include <atomic>

#include "engine/kernels/cpu/backend.h"

namespace zerod::kernels {
namespace {

std::atomic<BackendFactory>& Substitute(c10::DeviceType type) {
  static std::array<std::atomic<BackendFactory>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> factories;
  return factories.at(static_cast<size_t>(type));
}

}  // namespace

std::unique_ptr<Backend> BackendFor(c10::Device device) {
  if (const BackendFactory factory = Substitute(device.type())) return factory(device);
  return device.is_cpu() ? cpu::MakeBackend() : MakeGpuBackend(device);
}

void SubstituteBackend(c10::DeviceType type, BackendFactory factory) { Substitute(type) = factory; }

}  // namespace zerod::kernels
