// The Transport for host memory: Gloo between hosts, and shared memory within one.

#ifndef ZEROD_ENGINE_COMM_GLOO_TRANSPORT_H_
#define ZEROD_ENGINE_COMM_GLOO_TRANSPORT_H_

#include <chrono>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "engine/comm/transport.h"

namespace zerod {

struct GlooOptions {
  int rank = 0;
  int size = 1;
  // The IP address to listen on. Empty: that of the host's name. GLOO_SOCKET_IFNAME overrides it.
  std::string address = "127.0.0.1";
  std::chrono::milliseconds timeout = std::chrono::minutes(30);  // Of one wait.
  bool shared_memory = true;  // Between ranks on one host, in place of Gloo.
};

// Connects to the other ranks, which meet through `store`.
std::unique_ptr<Transport> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                       const GlooOptions& options);

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_GLOO_TRANSPORT_H_
