// See ../context.h.

#ifndef ZEROD_GLOO_SHIM_TRANSPORT_DEVICE_H_
#define ZEROD_GLOO_SHIM_TRANSPORT_DEVICE_H_

namespace gloo::transport {

class Device;
class UnboundBuffer {};

}  // namespace gloo::transport

#endif  // ZEROD_GLOO_SHIM_TRANSPORT_DEVICE_H_
