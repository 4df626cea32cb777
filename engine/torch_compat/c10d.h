// torch.distributed's backends, as C++ classes. The tests of the transports check these.

#ifndef ZEROD_ENGINE_TORCH_COMPAT_C10D_H_
#define ZEROD_ENGINE_TORCH_COMPAT_C10D_H_

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "engine/torch_compat/version.h"

namespace zerod {

// With no `address`, Gloo chooses the interface.
c10::intrusive_ptr<c10d::Backend> MakeGlooBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size, const std::string& address,
                                                  std::chrono::milliseconds timeout);

// These two were renamed in PyTorch 2.14.
c10::intrusive_ptr<c10d::Work> AllGatherSingle(auto& backend, at::Tensor& all, at::Tensor& own,
                                               const c10d::AllgatherOptions& options) {
  if constexpr (requires { backend.all_gather_single(all, own, options); }) {
    return backend.all_gather_single(all, own, options);
  } else {
    return backend._allgather_base(all, own, options);
  }
}

c10::intrusive_ptr<c10d::Work> ReduceScatterSingle(auto& backend, at::Tensor& own, at::Tensor& all,
                                                   const c10d::ReduceScatterOptions& options) {
  if constexpr (requires { backend.reduce_scatter_single(own, all, options); }) {
    return backend.reduce_scatter_single(own, all, options);
  } else {
    return backend._reduce_scatter_base(own, all, options);
  }
}

}  // namespace zerod

#endif  // ZEROD_ENGINE_TORCH_COMPAT_C10D_H_
