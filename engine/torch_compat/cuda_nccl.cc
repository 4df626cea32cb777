#include <cstdlib>
#include <utility>

#include "engine/device/nccl.h"
#include "engine/torch_compat/version.h"

// The wheels of 2.16 have only the second of PyTorch's two backends for NCCL.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace zerod {
namespace {

// ProcessGroupNCCL takes these only from the environment, where a user's own values stay.
void SetDefaults() {
  constexpr std::pair<const char*, const char*> kDefaults[] = {
      // Or a thread asks the store every second whether to dump the record of recent operations.
      {"TORCH_NCCL_DUMP_ON_TIMEOUT", "0"},
      // Nothing then reads that record, which costs time at each operation.
      {"TORCH_NCCL_TRACE_BUFFER_SIZE", "0"},
      // After a failure, its watchdog sleeps for four times this before it ends the process.
      {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "250"}};
  for (const auto& [name, value] : kDefaults) setenv(name, value, /*overwrite=*/0);
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> ConnectNccl(const c10::intrusive_ptr<c10d::Store>& store,
                                              int rank, int size, c10::Device device,
                                              std::chrono::milliseconds timeout) {
  SetDefaults();
  // Its kernels go ahead of those of the compute stream that are waiting for room.
  auto options = NcclGroup::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = timeout;
  c10::intrusive_ptr<c10d::Backend> group =
      c10::make_intrusive<NcclGroup>(store, rank, size, std::move(options));
  group->setBoundDeviceId(device);
  // Or the first operation would connect, and it may be a batch in which not all ranks take part.
  group->eagerConnectSingleDevice(device);
  return group;
}

}  // namespace zerod
