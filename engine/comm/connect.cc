#include "engine/comm/connect.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <map>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "absl/strings/str_split.h"
#include "engine/check.h"
#include "engine/comm/backend_transport.h"
#include "engine/comm/staged_transport.h"
#include "engine/device/device.h"
#include "engine/device/nccl.h"
#include "host/environment.h"

namespace zerod {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;

std::string PlaceKey(int rank) { return c10::str("place/", rank); }

void TellPlace(c10d::Store& store, const ConnectOptions& options) {
  const at::Device device = options.device;
  store.set(
      PlaceKey(options.host.rank),
      c10::str(device.is_cuda() ? ListGpus().gpus.at(device.index()).uuid : "", " ", HostName()));
}

std::vector<RankPlace> LearnPlaces(c10d::Store& store, int size) {
  std::vector<RankPlace> places;
  places.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    const std::pair<std::string, std::string> words =
        absl::StrSplit(store.get_to_str(PlaceKey(rank)), absl::MaxSplits(' ', 1));
    places.push_back({.host = words.second, .gpu = words.first});
  }
  return places;
}

std::unique_ptr<Transport> ConnectGpus(const Store& store, const ConnectOptions& options) {
  const GlooOptions& host = options.host;
  if (host.size == 1) return StageThroughHost(ConnectGloo(store, host), options.device);
  const GpuRoute route = ChooseGpuRoute(LearnPlaces(*store, host.size), options.library);
  const Store own = c10::make_intrusive<c10d::PrefixStore>("gpus", store);
  if (route.library == GpuLibrary::kNccl) {
    // A transfer begins only when all ranks have come to it, so one that takes this long is stuck.
    const auto timeout =
        std::min<std::chrono::milliseconds>(host.timeout, std::chrono::minutes(30));
    // Within a host an all-to-all moves the same bytes, and lets the owner add them in fp32.
    std::unique_ptr<Transport> nccl = MakeBackendTransport(
        options.nccl ? options.nccl
                     : ConnectNccl(own, host.rank, host.size, options.device, timeout),
        {.device = options.device,
         .reduce_scatter = route.spans_hosts,
         .borrowed = static_cast<bool>(options.nccl)});
    WarmUp(*nccl);
    return nccl;
  }
  if (options.library == GpuLibrary::kAuto && host.rank == 0) {
    std::cerr << "Ranks share a GPU, so their tensors go through the host's memory, not NCCL\n";
  }
  return StageThroughHost(ConnectGloo(own, host), options.device);
}

}  // namespace

void WarmUp(Transport& transport) {
  // Large enough for the algorithms that a bucket gets.
  constexpr int64_t kElements = 4 << 20;
  const int size = transport.size();
  const at::Tensor rows = at::full({size, kElements / size}, transport.rank() + 1,
                                   at::device(transport.device()).dtype(at::kFloat));
  const at::Tensor received = at::zeros_like(rows);
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < size; ++peer) {
    sends.push_back({peer, rows[peer]});
    receives.push_back({peer, received[peer]});
  }
  transport.Start(std::move(sends), std::move(receives), /*tag=*/0)->Wait();
  transport.StartAllGather(rows)->Wait();
  if (!received.all().item<bool>() || !rows.equal(received)) {
    throw Error("the first messages between the ranks arrived wrong");
  }
  if (transport.has_reduce_scatter()) transport.StartReduceScatter(rows)->Wait();
}

GpuRoute ChooseGpuRoute(const std::vector<RankPlace>& places, GpuLibrary wanted) {
  GpuRoute route{wanted == GpuLibrary::kAuto ? GpuLibrary::kNccl : wanted, false};
  std::map<std::string, size_t> first_users;
  for (size_t rank = 0; rank < places.size(); ++rank) {
    const RankPlace& place = places[rank];
    ZEROD_REQUIRE(!place.gpu.empty(), "rank ", rank, " on ", place.host,
                  " computes on a CPU, and others on GPUs. All must have one kind of device");
    if (const auto [first, is_new] = first_users.emplace(place.gpu, rank); !is_new) {
      ZEROD_REQUIRE(wanted != GpuLibrary::kNccl, "ranks ", first->second, " and ", rank,
                    " share a GPU, which NCCL does not allow");
      route.library = GpuLibrary::kGloo;
    }
    route.spans_hosts = route.spans_hosts || place.host != places[0].host;
  }
  return route;
}

std::shared_ptr<Communicator> Connect(const Store& store, const ConnectOptions& options) {
  const bool on_gpu = options.device.is_cuda();
  ZEROD_REQUIRE(!on_gpu || options.device.has_index(), "a rank's GPU must have a number");
  UseDevice(options.device);
  // A rank on a CPU tells too, so that one on a GPU does not wait for it.
  if (options.host.size > 1) TellPlace(*store, options);
  std::unique_ptr<Transport> host = ConnectGloo(store, options.host);
  return std::make_shared<Communicator>(std::move(host),
                                        on_gpu ? ConnectGpus(store, options) : nullptr);
}

}  // namespace zerod
