#ifndef ZEROD_WORKER_COMM_GLOO_TRANSPORT_H_
#define ZEROD_WORKER_COMM_GLOO_TRANSPORT_H_

#include <chrono>
#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "worker/comm/transport.h"

namespace zerod {

struct GlooOptions {
  int rank = 0;
  int size = 1;
  bool loopback = true;  // Every rank is on this host, so no other interface is listened on.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);  // Of one wait.
  bool shared_memory = true;  // Between ranks on one host, in place of Gloo.
};

// Connects to the other ranks, which meet through `store`.
std::unique_ptr<Transport> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                       const GlooOptions& options);

}  // namespace zerod

#endif  // ZEROD_WORKER_COMM_GLOO_TRANSPORT_H_
