// A Transport for a GPU's tensors that needs no library of the GPU's.

#ifndef ZEROD_ENGINE_COMM_STAGED_TRANSPORT_H_
#define ZEROD_ENGINE_COMM_STAGED_TRANSPORT_H_

#include <memory>

#include "engine/comm/transport.h"

namespace zerod {

// Carries `device`'s tensors over a transport for host memory, with a copy at each end for which
// the host waits. It is for ranks that share a GPU, which NCCL refuses.
std::unique_ptr<Transport> StageThroughHost(std::unique_ptr<Transport> host, at::Device device);

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_STAGED_TRANSPORT_H_
