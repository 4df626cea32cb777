// From a store and a device to a rank's Communicator.

#ifndef ZEROD_ENGINE_COMM_CONNECT_H_
#define ZEROD_ENGINE_COMM_CONNECT_H_

#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "engine/comm/communicator.h"
#include "engine/comm/gloo_transport.h"

namespace zerod {

// What carries a GPU's tensors. kAuto is NCCL, unless two ranks share a GPU.
enum class GpuLibrary { kAuto, kNccl, kGloo };

struct ConnectOptions {
  GlooOptions host;  // Its rank, size and timeout hold for the GPU's library too.
  at::Device device = at::kCPU;
  GpuLibrary library = GpuLibrary::kAuto;
  // The process's own, if it has one for these ranks. A second would take buffers on the GPU again.
  c10::intrusive_ptr<c10d::Backend> nccl;
};

// Collective. It makes the device the calling thread's. A world of one needs no store.
std::shared_ptr<Communicator> Connect(const c10::intrusive_ptr<c10d::Store>& store,
                                      const ConnectOptions& options);

// Collective. Runs and checks each of NCCL's operations once, a message to this rank itself too.
// NCCL makes an operation's buffers at its first use, which would be at the activations' peak.
void WarmUp(Transport& transport);

struct RankPlace {
  std::string host;
  std::string gpu;  // Its UUID. Empty on a CPU.
};

struct GpuRoute {
  GpuLibrary library;
  bool spans_hosts;
};

// For ranks at `places`, of which one at least has a GPU. Throws UsageError unless all have, or if
// NCCL is wanted and cannot serve them.
GpuRoute ChooseGpuRoute(const std::vector<RankPlace>& places, GpuLibrary wanted);

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_CONNECT_H_
