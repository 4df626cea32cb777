// Any device's streams, with none of its headers. The tests' device with streams checks these.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_STREAMS_H_
#define ZEROD_ENGINE_TORCH_COMPAT_STREAMS_H_

#include <c10/core/impl/VirtualGuardImpl.h>

#include "engine/torch_compat/version.h"

namespace zerod {

inline c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline c10::Stream HighPriorityStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
}

}  // namespace zerod

#endif  // ZEROD_ENGINE_TORCH_COMPAT_STREAMS_H_
