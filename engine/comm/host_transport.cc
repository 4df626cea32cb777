#include "engine/comm/host_transport.h"

#include <ATen/ATen.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <iostream>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "engine/comm/neighbours.h"
#include "engine/comm/shared_memory.h"
#include "zerod/error.h"

namespace zerod {
namespace {

using Lock = std::unique_lock<std::mutex>;
using Timeout = std::chrono::milliseconds;

constexpr size_t kLargestInSocket = 4096;
constexpr int64_t kInSocket = -1;

struct Envelope {
  int64_t tag;
  int64_t number;  // The receipt repeats it.
  int64_t offset;  // In the sender's shared memory, or kInSocket.
  size_t bytes;
};

struct Offer {
  Envelope envelope;
  std::string content;  // If it was in the socket.
};

// The sending or the receiving of one message.
struct Operation {
  enum class State { kPending, kCopying, kDone, kFailed };

  bool ended() const { return state == State::kDone || state == State::kFailed; }
  void End(bool done) {
    data.reset();
    state = done ? State::kDone : State::kFailed;
  }

  int peer;
  at::Tensor data;
  State state = State::kPending;
};
using Operations = std::vector<std::shared_ptr<Operation>>;

// Guards all operations and queues. A transfer may outlive its transport.
struct Monitor {
  std::mutex mutex;
  std::condition_variable changed;
};

PeerLostError Lost(int peer, const char* how = "its process has ended") {
  return PeerLostError(c10::str("lost contact with rank ", peer, ": ", how));
}

bool SendPacket(const Descriptor& socket, std::span<iovec> parts, Timeout timeout) {
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  while (sendmsg(socket.get(), &message, MSG_NOSIGNAL) < 0) {
    pollfd room{socket.get(), POLLOUT, 0};
    if (errno != EAGAIN || poll(&room, 1, static_cast<int>(timeout.count())) == 0) return false;
  }
  return true;
}

// Hands each packet that has arrived to `use`, and returns whether the socket is still open.
template <typename Function>
bool ReceivePackets(const Descriptor& socket, const Function& use) {
  char packet[sizeof(Envelope) + kLargestInSocket];
  while (true) {
    const ssize_t length = recv(socket.get(), packet, sizeof(packet), 0);
    if (length > 0) {
      use(std::string_view(packet, length));
    } else if (length == 0 || errno != ECONNRESET) {  // A reset comes ahead of the last packets.
      return length < 0 && errno == EAGAIN;
    }
  }
}

bool ReadShared(const Descriptor& memory, const Envelope& envelope, char* out) {
  for (size_t done = 0; done < envelope.bytes;) {
    const ssize_t length = pread(memory.get(), out + done, envelope.bytes - done,
                                 envelope.offset + static_cast<int64_t>(done));
    if (length == 0 || (length < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(length, 0);
  }
  return true;
}

class HostTransfer : public Transfer {
 public:
  HostTransfer(std::shared_ptr<Monitor> monitor, Timeout timeout)
      : monitor_(std::move(monitor)), timeout_(timeout) {}

  // What was not waited for must not be written to later.
  ~HostTransfer() override {
    Lock lock(monitor_->mutex);
    for (const std::shared_ptr<Operation>& receive : receives) {
      monitor_->changed.wait(lock, [&] { return receive->state != Operation::State::kCopying; });
      receive->End(false);
    }
  }

  void Wait() override {
    Await(receives);
    Await(sends);
    if (remote) remote->Wait();
  }

  Operations receives;
  Operations sends;
  std::unique_ptr<Transfer> remote;

 private:
  void Await(const Operations& operations) {
    Lock lock(monitor_->mutex);
    for (const std::shared_ptr<Operation>& operation : operations) {
      if (!monitor_->changed.wait_for(lock, timeout_, [&] { return operation->ended(); })) {
        throw Lost(operation->peer, "the wait for it timed out");
      }
      if (operation->state == Operation::State::kFailed) throw Lost(operation->peer);
    }
  }

  std::shared_ptr<Monitor> monitor_;
  Timeout timeout_;
};

class HostTransport : public Transport {
 public:
  HostTransport(std::unique_ptr<Transport> network, std::shared_ptr<SharedMemory> memory,
                std::map<int, Neighbour> neighbours, Timeout timeout)
      : network_(std::move(network)), memory_(std::move(memory)), timeout_(timeout) {
    TORCH_CHECK(wake_.valid(), "eventfd: ", std::strerror(errno));
    for (auto& [rank, neighbour] : neighbours) peers_[rank].link = std::move(neighbour);
    thread_ = std::thread([this] { Serve(); });
  }

  ~HostTransport() override {
    // Before any message's memory is freed: a peer that is reading it then gets no receipt through.
    for (const auto& [rank, peer] : peers_) {
      shutdown(peer.link.out.get(), SHUT_RDWR);
      shutdown(peer.link.in.get(), SHUT_RDWR);
    }
    {
      const Lock lock(monitor_->mutex);
      stopping_ = true;
    }
    eventfd_write(wake_.get(), 1);
    thread_.join();
  }

  int rank() const override { return network_->rank(); }
  int size() const override { return network_->size(); }
  at::Device device() const override { return at::kCPU; }
  at::Tensor Allocate(int64_t bytes) override { return memory_->Allocate(bytes); }

  std::unique_ptr<Transfer> Start(std::vector<Message> sends, std::vector<Message> receives,
                                  int tag) override {
    auto transfer = std::make_unique<HostTransfer>(monitor_, timeout_);
    const auto is_near = [this](const Message& message) { return peers_.contains(message.peer); };
    for (const Message& message : receives) {
      if (is_near(message)) transfer->receives.push_back(Receive(message, tag));
    }
    at::Tensor last;  // A gather sends one tensor to all, and it is made shared only once.
    at::Tensor shared;
    for (const Message& message : sends) {
      if (!is_near(message)) continue;
      if (!last.defined() || !last.is_set_to(message.data)) shared = Shareable(message.data);
      last = message.data;
      transfer->sends.push_back(Send({message.peer, shared}, tag));
    }
    std::erase_if(sends, is_near);
    std::erase_if(receives, is_near);
    if (!sends.empty() || !receives.empty()) {
      transfer->remote = network_->Start(std::move(sends), std::move(receives), tag);
    }
    return transfer;
  }

 private:
  // A multimap keeps the entries of one tag in order.
  struct Peer {
    Neighbour link;
    std::multimap<int64_t, Offer> offers;
    std::multimap<int64_t, std::shared_ptr<Operation>> receives;
    std::map<int64_t, std::shared_ptr<Operation>> unconfirmed;  // By number.
    bool in_is_open = true;
    bool out_is_open = true;
  };

  at::Tensor Shareable(const at::Tensor& data) {
    if (data.nbytes() <= kLargestInSocket || memory_->Find(data)) return data;
    at::Tensor copy = memory_->Allocate(static_cast<int64_t>(data.nbytes()));
    std::memcpy(copy.data_ptr(), data.const_data_ptr(), data.nbytes());
    return copy;
  }

  std::shared_ptr<Operation> Send(const Message& message, int tag) {
    Peer& peer = peers_.at(message.peer);
    auto operation = std::make_shared<Operation>(message.peer, message.data);
    const size_t bytes = message.data.nbytes();
    const bool small = bytes <= kLargestInSocket;
    Envelope envelope{tag, ++sent_, small ? kInSocket : *memory_->Find(message.data), bytes};
    if (small) {
      operation->End(true);
    } else {
      const Lock lock(monitor_->mutex);
      if (!peer.out_is_open) throw Lost(message.peer);
      peer.unconfirmed[envelope.number] = operation;
    }
    iovec parts[] = {{&envelope, sizeof(envelope)}, {message.data.data_ptr(), small ? bytes : 0}};
    if (!SendPacket(peer.link.out, parts, timeout_)) throw Lost(message.peer);
    return operation;
  }

  std::shared_ptr<Operation> Receive(const Message& message, int tag) {
    Peer& peer = peers_.at(message.peer);
    auto operation = std::make_shared<Operation>(message.peer, message.data);
    const Lock lock(monitor_->mutex);
    if (const auto offer = peer.offers.lower_bound(tag);
        offer != peer.offers.end() && offer->first == tag) {
      if (Match(peer.offers.extract(offer).mapped(), operation)) {
        eventfd_write(wake_.get(), 1);
      }
    } else if (peer.in_is_open) {
      peer.receives.emplace(tag, operation);
    } else {
      operation->End(false);
    }
    return operation;
  }

  // With the lock held. Returns whether a copy is left for the thread.
  bool Match(const Offer& offer, const std::shared_ptr<Operation>& receive) {
    if (!receive->ended() && receive->data.nbytes() != offer.envelope.bytes) receive->End(false);
    if (offer.envelope.offset != kInSocket) {
      copies_.emplace_back(offer.envelope, receive);
      return true;
    }
    if (receive->ended()) return false;
    offer.content.copy(static_cast<char*>(receive->data.data_ptr()), offer.content.size());
    receive->End(true);
    return false;
  }

  void Serve() {
    Lock lock(monitor_->mutex);
    while (true) {
      std::vector<pollfd> sockets = {{wake_.get(), POLLIN, 0}};
      for (auto& [rank, peer] : peers_) {
        ReadOffers(peer);
        ReadReceipts(peer);
        if (peer.in_is_open) sockets.push_back({peer.link.in.get(), POLLIN, 0});
        if (peer.out_is_open) sockets.push_back({peer.link.out.get(), POLLIN, 0});
      }
      monitor_->changed.notify_all();
      if (!copies_.empty()) {
        CopyNext(lock);
        continue;
      }
      if (stopping_) return;
      lock.unlock();
      poll(sockets.data(), sockets.size(), -1);
      eventfd_t ignored = 0;
      eventfd_read(wake_.get(), &ignored);
      lock.lock();
    }
  }

  void ReadOffers(Peer& peer) {
    peer.in_is_open = ReceivePackets(peer.link.in, [&](std::string_view packet) {
      Offer offer{{}, std::string(packet.substr(sizeof(Envelope)))};
      std::memcpy(&offer.envelope, packet.data(), sizeof(Envelope));
      const int64_t tag = offer.envelope.tag;
      if (const auto receive = peer.receives.lower_bound(tag);
          receive != peer.receives.end() && receive->first == tag) {
        Match(offer, peer.receives.extract(receive).mapped());
      } else {
        peer.offers.emplace(tag, std::move(offer));
      }
    });
    if (peer.in_is_open) return;
    for (const auto& [tag, receive] : std::exchange(peer.receives, {})) receive->End(false);
  }

  static void ReadReceipts(Peer& peer) {
    peer.out_is_open = ReceivePackets(peer.link.out, [&](std::string_view packet) {
      int64_t number = 0;
      std::memcpy(&number, packet.data(), sizeof(number));
      if (const auto send = peer.unconfirmed.extract(number)) send.mapped()->End(true);
    });
    if (peer.out_is_open) return;
    for (const auto& [number, send] : std::exchange(peer.unconfirmed, {})) send->End(false);
  }

  void CopyNext(Lock& lock) {
    auto [envelope, receive] = std::move(copies_.front());
    copies_.pop_front();
    const Neighbour& link = peers_.at(receive->peer).link;
    const bool wanted = !receive->ended();
    if (wanted) receive->state = Operation::State::kCopying;
    lock.unlock();
    iovec receipt{&envelope.number, sizeof(envelope.number)};
    const bool read =
        wanted && ReadShared(link.memory, envelope, static_cast<char*>(receive->data.data_ptr()));
    const bool confirmed = SendPacket(link.in, {&receipt, 1}, timeout_);
    lock.lock();
    receive->End(read && confirmed);
  }

  std::unique_ptr<Transport> network_;
  std::shared_ptr<SharedMemory> memory_;
  Timeout timeout_;
  std::shared_ptr<Monitor> monitor_ = std::make_shared<Monitor>();
  std::map<int, Peer> peers_;
  std::deque<std::pair<Envelope, std::shared_ptr<Operation>>> copies_;
  int64_t sent_ = 0;
  bool stopping_ = false;
  Descriptor wake_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Transport> AddSharedMemory(std::unique_ptr<Transport> network, Timeout timeout) {
  if (network->size() == 1) return network;
  const absl::StatusOr<std::shared_ptr<SharedMemory>> memory = SharedMemory::Create();
  if (!memory.ok()) {
    std::cerr << c10::str("zerod: rank ", network->rank(), " has no shared memory, so it uses ",
                          "the network within its host too: ", memory.status().message(), "\n");
  }
  std::map<int, Neighbour> neighbours =
      MeetNeighbours(*network, memory.ok() ? (*memory)->descriptor() : -1);
  if (neighbours.empty()) return network;
  return std::make_unique<HostTransport>(std::move(network), *memory, std::move(neighbours),
                                         timeout);
}

}  // namespace zerod
