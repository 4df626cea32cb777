// A Transport over a c10d backend whose operations are ordered on streams, as NCCL's are.

#ifndef ZEROD_ENGINE_COMM_BACKEND_TRANSPORT_H_
#define ZEROD_ENGINE_COMM_BACKEND_TRANSPORT_H_

#include <chrono>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "engine/comm/transport.h"

namespace zerod {

struct BackendOptions {
  at::Device device = at::kCPU;
  bool reduce_scatter = false;  // See Transport::has_reduce_scatter().
  bool borrowed = false;        // Somebody else shuts the backend down.
  // For each step of closing, any of which a lost peer can hold up for ever.
  std::chrono::milliseconds patience = std::chrono::seconds(20);
};

// Tags are ignored. Destroying it shuts the backend down, or after a failure aborts it; if neither
// ends in time, the backend is left to the process's exit.
std::unique_ptr<Transport> MakeBackendTransport(c10::intrusive_ptr<c10d::Backend> backend,
                                                const BackendOptions& options);

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_BACKEND_TRANSPORT_H_
