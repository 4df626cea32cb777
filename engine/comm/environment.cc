// World::FromEnvironment(): ranks that torchrun, srun or a script started.

#include <atomic>
#include <optional>
#include <string>
#include <string_view>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "absl/strings/numbers.h"
#include "engine/check.h"
#include "engine/comm/connect.h"
#include "engine/device/device.h"
#include "host/environment.h"
#include "zerod/world.h"

namespace zerod {
namespace {

std::string RequiredVariable(const char* name) {
  ZEROD_REQUIRE(!Variable(name).empty(), "the environment has no ", name,
                ". A rank needs MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE: torchrun sets them "
                "all, and srun the last two");
  return Variable(name);
}

int Number(const char* name, int least, int most) {
  const std::string text = RequiredVariable(name);
  int value = 0;
  ZEROD_REQUIRE(absl::SimpleAtoi(text, &value) && value >= least && value <= most, name, " is '",
                text, "', but must be a whole number from ", least, " to ", most);
  return value;
}

struct Names {
  const char* rank;
  const char* size;
  const char* local_rank;
};

std::optional<Names> FindLauncher() {
  if (!Variable("RANK").empty() || !Variable("WORLD_SIZE").empty()) {
    return Names{"RANK", "WORLD_SIZE", "LOCAL_RANK"};
  }
  // SLURM_NTASKS is set in a batch script too, where there is one process.
  if (!Variable("SLURM_STEP_NUM_TASKS").empty()) {
    return Names{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"};
  }
  return std::nullopt;
}

c10::intrusive_ptr<c10d::Store> ConnectStore(const std::string& host, const GlooOptions& gloo) {
  c10d::TCPStoreOptions options;
  options.port = Number("MASTER_PORT", 1, 65535);
  // torchrun serves a store on that port itself, and keeps it when it restarts the ranks.
  options.isServer = gloo.rank == 0 && Variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  options.multiTenant = true;
  options.useLibUV = false;  // Not every build of LibTorch has it.
  static std::atomic<int> worlds = 0;
  return c10::make_intrusive<c10d::PrefixStore>(
      c10::str("zerod/", Variable("TORCHELASTIC_RESTART_COUNT"), "/", worlds++),
      c10::make_intrusive<c10d::TCPStore>(host, options));
}

}  // namespace

World World::FromEnvironment() {
  const std::string device = Variable(kDeviceVariable);
  return FromEnvironment(device.empty() ? "auto" : device);
}

World World::FromEnvironment(std::string_view device) {
  GlooOptions options;
  int local_rank = 0;
  if (const std::optional<Names> names = FindLauncher()) {
    options.size = Number(names->size, 1, 1 << 20);
    options.rank = Number(names->rank, 0, options.size - 1);
    if (!Variable(names->local_rank).empty()) {
      local_rank = Number(names->local_rank, 0, options.size - 1);
    }
  }
  const at::Device chosen = ChooseDevice(device, local_rank);
  c10::intrusive_ptr<c10d::Store> store;
  if (options.size > 1) {
    const std::string host = RequiredVariable("MASTER_ADDR");
    if (host != "localhost" && host != "::1" && !host.starts_with("127.")) options.address.clear();
    store = ConnectStore(host, options);
  }
  return {Connect(store, {.host = options, .device = chosen}), local_rank};
}

}  // namespace zerod
