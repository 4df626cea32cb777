// Makes NCCL's backend, without showing its headers to the caller.

#ifndef ZEROD_ENGINE_DEVICE_NCCL_H_
#define ZEROD_ENGINE_DEVICE_NCCL_H_

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace zerod {

// Collective. Once it returns, the store is not waited for again. An operation that NCCL reports
// as failed, or that takes longer than `timeout`, ends the process, since nothing else is sure to
// free a host that waits for it.
c10::intrusive_ptr<c10d::Backend> ConnectNccl(const c10::intrusive_ptr<c10d::Store>& store,
                                              int rank, int size, c10::Device device,
                                              std::chrono::milliseconds timeout);

}  // namespace zerod

#endif  // ZEROD_ENGINE_DEVICE_NCCL_H_
