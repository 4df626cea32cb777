// What the self-test's child processes do.

#include <ATen/Parallel.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <vector>

#include "engine/comm/backend_transport.h"
#include "engine/comm/connect.h"
#include "engine/device/device.h"
#include "engine/device/nccl.h"
#include "engine/device/tensor_heap.h"
#include "host/host.h"
#include "host/openmp.h"
#include "host/sandbox/confine.h"
#include "host/subprocess.h"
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

// A world of one rank never calls NCCL, though NCCL would serve it.
void CheckLoneNccl(const Task& task) {
  RunAndTell({"connecting, sending and gathering", [&](Findings&) {
                const at::Device device(task.device);
                UseDevice(device);
                const auto store = c10::make_intrusive<c10d::FileStore>(task.store, 1);
                WarmUp(
                    *MakeBackendTransport(ConnectNccl(store, 0, 1, device, std::chrono::hours(1)),
                                          {.device = device, .reduce_scatter = true}));
              }});
}

// As a worker's rank is, with no root but this program's folder. It must come before any thread.
void EnterSandbox(const Task& task) {
  if (!KernelCanConfine()) return;
  const absl::StatusOr<Roots> roots = Roots::Of({}, {SiblingProgram(".")});
  const absl::Status status =
      roots.ok() ? Confine(*roots, {}, task.device == "cpu" ? Devices::kNone : Devices::kGpus)
                 : roots.status();
  RunAndTell({"entering a worker's sandbox", [&](Findings& findings) {
                findings.Require(status.ok(), status.ToString());
                findings.Require(!std::ifstream("/proc/self/environ"), "it lets all be read");
              }});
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
  const int threads = is_kernels ? std::clamp(InspectHost().cores / task.size, 1, 4) : 1;
  if (task.kind != Task::Kind::kDescribeHost && task.kind != Task::Kind::kDescribeGpus) {
    EnterSandbox(task);
  }
  at::set_num_threads(threads);
  RemoveOpenMpRegistration(getpid());
  switch (task.kind) {
    case Task::Kind::kDescribeHost:
      return Describe("describing the host", DescribeHost);
    case Task::Kind::kDescribeGpus:
      return Describe("listing the GPUs", DescribeGpus);
    case Task::Kind::kKernels:
      return CheckKernels(task);
    case Task::Kind::kLoneNccl:
      return CheckLoneNccl(task);
    case Task::Kind::kRank:
      return CheckRank(task);
  }
}

}  // namespace zerod::selftest
