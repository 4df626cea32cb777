#include "tests/engine/support/late_device/ranks.h"

#include <ATen/ATen.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <filesystem>
#include <map>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "engine/comm/communicator.h"
#include "tests/engine/support/late_device/device.h"
#include "tests/engine/support/late_device/queues.h"
#include "tests/engine/support/ranks.h"
#include "zerod/error.h"

namespace zerod::late {
namespace {

constexpr int kDeviceTag = -1;

// A socket to each peer, for the messages of the hosts and of the devices. They are small, so a
// send does not block.
//
// A real device works while its host waits for another host. This one would not, so a host that
// meets a device's message ahead of the one that it needs has its own device answer it.
class Wires {
 public:
  Wires(int rank, std::vector<int> sockets)
      : rank_(rank), sockets_(std::move(sockets)), device_messages_(sockets_.size()) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(sockets_.size()); }

  void Send(int peer, int tag, const at::Tensor& data) {
    const Header header{tag, data.nbytes()};
    std::string bytes(reinterpret_cast<const char*>(&header), sizeof(header));
    bytes.append(static_cast<const char*>(data.const_data_ptr()), data.nbytes());
    Require(peer, send(sockets_[peer], bytes.data(), bytes.size(), MSG_NOSIGNAL), bytes.size());
  }

  void Receive(int peer, int tag, const at::Tensor& data) {
    std::deque<std::string>& arrived = arrived_[{peer, tag}];
    while (arrived.empty()) {
      Header header{};
      Read(peer, &header, sizeof(header));
      std::string& bytes = arrived_[{peer, header.tag}].emplace_back(header.bytes, '\0');
      Read(peer, bytes.data(), bytes.size());
      if (header.tag != kDeviceTag) continue;
      const size_t number = device_messages_[peer]++;
      if (tag != kDeviceTag) Queues::Get().Reach(exchanges_.at(number));
    }
    TORCH_CHECK(arrived.front().size() == data.nbytes(), "a message met one of another size");
    arrived.front().copy(static_cast<char*>(data.data_ptr()), data.nbytes());
    arrived.pop_front();
  }

  // After the current stream's work, sends one message to each peer and receives one from each.
  Point QueueExchange(const std::vector<Message>& sends, const std::vector<Message>& receives) {
    Queues& queues = Queues::Get();
    queues.Block(kTransportStream, queues.End(Queues::current));
    return exchanges_.emplace_back(
        queues.Add(kTransportStream, [this, out = ByPeer(sends), in = ByPeer(receives)] {
          for (const auto& [peer, data] : out) Send(peer, kDeviceTag, data);
          for (const auto& [peer, data] : in) Receive(peer, kDeviceTag, data);
        }));
  }

 private:
  struct Header {
    int64_t tag;
    size_t bytes;
  };

  static void Require(int peer, ssize_t moved, size_t bytes) {
    if (std::cmp_not_equal(moved, bytes)) throw PeerLostError(c10::str("lost rank ", peer));
  }

  void Read(int peer, void* to, size_t bytes) {
    // The end of a disk's io_uring interrupts a call that has a time limit.
    for (std::span rest(static_cast<char*>(to), bytes); !rest.empty();) {
      const ssize_t got = TEMP_FAILURE_RETRY(recv(sockets_[peer], rest.data(), rest.size(), 0));
      if (got <= 0) Require(peer, got, bytes);
      rest = rest.subspan(got);
    }
  }

  std::map<int, at::Tensor> ByPeer(const std::vector<Message>& messages) const {
    std::map<int, at::Tensor> all;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank_) all[peer] = at::empty(0);
    }
    for (const Message& message : messages) all.at(message.peer) = Alias(message.data);
    return all;
  }

  int rank_;
  std::vector<int> sockets_;
  std::map<std::pair<int, int64_t>, std::deque<std::string>> arrived_;  // By peer and tag.
  std::vector<size_t> device_messages_;                                 // Read, by peer.
  std::vector<Point> exchanges_;
};

class Deferred : public Transfer {
 public:
  explicit Deferred(std::function<void()> wait) : wait_(std::move(wait)) {}
  void Wait() override { wait_(); }

 private:
  std::function<void()> wait_;
};

class WireTransport : public Transport {
 public:
  WireTransport(Wires& wires, at::Device device, bool scatters = false)
      : wires_(wires), device_(device), scatters_(scatters) {}

  int rank() const override { return wires_.rank(); }
  int size() const override { return wires_.size(); }
  at::Device device() const override { return device_; }

  std::unique_ptr<Transfer> Start(std::vector<Message> sends, std::vector<Message> receives,
                                  int tag) override {
    if (!device_.is_cpu()) return Holding(wires_.QueueExchange(sends, receives), sends, receives);
    for (const Message& message : sends) wires_.Send(message.peer, tag, message.data);
    return std::make_unique<Deferred>([this, receives, tag] {
      for (const Message& message : receives) wires_.Receive(message.peer, tag, message.data);
    });
  }

  bool has_reduce_scatter() const override { return scatters_; }
  std::unique_ptr<Transfer> StartReduceScatter(const at::Tensor& whole) override {
    const at::Tensor parts = whole.view({size(), -1});
    const at::Tensor terms = at::zeros(parts.sizes(), whole.scalar_type());
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      sends.push_back({peer, parts[peer]});
      receives.push_back({peer, terms[peer]});
    }
    wires_.QueueExchange(sends, receives);
    const auto add = [own = Alias(parts[rank()]), terms] { own.add_(terms.sum(0)); };
    return Holding(Queues::Get().Add(kTransportStream, add), sends, receives);
  }

 private:
  static std::unique_ptr<Transfer> Holding(Point done, const std::vector<Message>& sends,
                                           const std::vector<Message>& receives) {
    return std::make_unique<Deferred>(
        [done, sends, receives] { Queues::Get().Block(Queues::current, done); });
  }

  Wires& wires_;
  at::Device device_;
  bool scatters_;
};

}  // namespace

WatchedStreams::WatchedStreams() : Streams(kDevice) {}

at::Tensor WatchedStreams::AllocatePinned(int64_t bytes) { return late::AllocatePinned(bytes); }

bool WatchedStreams::LeavesOut(const Place& place) {
  const std::string file = std::filesystem::path(place.file_name()).filename();
  return *places.insert(c10::str(file, ":", place.line())).first == left_out;
}

void RunOnLateDevices(int size, const std::function<void(const Rank&)>& body) {
  std::vector<std::vector<int>> sockets(size, std::vector(size, -1));
  for (int i = 0; i < size; ++i) {
    for (int j = 0; j < i; ++j) {
      std::array<int, 2> pair{};
      ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()), 0);
      sockets[i][j] = pair[0];
      sockets[j][i] = pair[1];
    }
  }
  const timeval patience{.tv_sec = 120};  // For a peer that has crashed.
  for (const int socket : sockets | std::views::join) {
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
  }
  RunProcesses(size, [&](int rank) {
    const absl::Cleanup hang_up = [&] {
      for (const int socket : sockets[rank]) shutdown(socket, SHUT_WR);
    };
    InstallDevice();
    Wires together(rank, sockets[rank]);
    Wires alone(0, {-1});
    const auto streams = std::make_shared<WatchedStreams>();
    const auto host = [](Wires& wires) { return std::make_unique<WireTransport>(wires, at::kCPU); };
    const auto cpu = [&](Wires& wires) {
      return World(std::make_shared<Communicator>(host(wires)), 0);
    };
    const auto late = [&](Wires& wires, bool scatters) {
      auto device = std::make_unique<WireTransport>(wires, kDevice, scatters);
      return World(std::make_shared<Communicator>(host(wires), std::move(device), streams), 0);
    };
    body({{late(together, false), cpu(together)},
          {late(alone, false), cpu(alone)},
          late(together, true),
          streams});
    Queues::Get().ReachAll();
  });
  for (const int socket : sockets | std::views::join) close(socket);
}

}  // namespace zerod::late
