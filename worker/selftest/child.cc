// What the self-test's child processes do.

#include <ATen/Parallel.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <vector>

#include "engine/comm/connect.h"
#include "engine/device/device.h"
#include "engine/device/tensor_heap.h"
#include "host/host.h"
#include "host/openmp.h"
#include "worker/selftest/check.h"
#include "worker/selftest/group.h"
#include "worker/selftest/machine.h"

namespace zerod::selftest {
namespace {

// Returns false if it threw.
bool RunAndTell(const Check& check) {
  TellBeginning(check.name);
  const Findings findings = RunCheck(check);
  Tell(findings.result());
  return !findings.threw();
}

void Describe(const char* name, std::vector<Fact> (*describe)()) {
  RunAndTell({name, [&](Findings&) {
                for (const Fact& fact : describe()) Tell(fact);
              }});
}

void CheckKernels(const Task& task) {
  const at::Device device(task.device);
  const auto open = [&](Findings&) { UseDevice(device); };
  if (!device.is_cpu() && !RunAndTell({"opening the GPU", open})) return;
  for (const Check& check : KernelChecks(device)) RunAndTell(check);
  for (const Check& check : LayerChecks(device)) RunAndTell(check);
}

// After an exception the ranks are out of step, and all else would fail too.
bool RunInStep(const std::vector<Check>& checks) {
  if (std::ranges::all_of(checks, RunAndTell)) return true;
  Tell(CheckResult{"the rest", CheckResult::Outcome::kSkipped, "the ranks are out of step"});
  return false;
}

void CheckRank(const Task& task) {
  InstallTensorHeap();
  std::optional<World> connected;
  const auto connect = [&](Findings&) {
    const at::Device device(task.device);
    const ConnectOptions options{
        .host = {.rank = task.rank,
                 .size = task.size,
                 .shared_memory = !device.is_cpu() || task.link == Task::Link::kSharedMemory},
        .device = device,
        .library = task.link == Task::Link::kNccl ? GpuLibrary::kNccl : GpuLibrary::kGloo};
    connected.emplace(Connect(c10::make_intrusive<c10d::FileStore>(task.store, task.size), options),
                      task.rank);
  };
  RunAndTell({"connecting", connect});
  if (!connected) return;
  if (task.collectives && !RunInStep(CollectiveChecks(*connected))) return;
  if (task.training) RunInStep(TrainingChecks(*connected));
}

}  // namespace

void RunTask(const Task& task) {
  const bool is_kernels = task.kind == Task::Kind::kKernels;
  at::set_num_threads(is_kernels ? std::clamp(InspectHost().cores / task.size, 1, 4) : 1);
  RemoveOpenMpRegistration(getpid());
  switch (task.kind) {
    case Task::Kind::kDescribeHost:
      return Describe("describing the host", DescribeHost);
    case Task::Kind::kDescribeGpus:
      return Describe("listing the GPUs", DescribeGpus);
    case Task::Kind::kKernels:
      return CheckKernels(task);
    case Task::Kind::kRank:
      return CheckRank(task);
  }
}

}  // namespace zerod::selftest
