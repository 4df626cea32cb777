#include "engine/comm/neighbours.h"

#include <ATen/ATen.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "zerod/error.h"

namespace zerod {
namespace {

constexpr int kMeetingTag = 2;  // The communicator's tags are 0 or odd.
constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using Random = std::array<uint64_t, 2>;

struct Card {
  Random name{};  // Zeros if the rank does not listen.
  Random secret{};
};

// The first packet on a connection. A descriptor travels with it.
struct Greeting {
  Greeting() {
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof(control);
  }
  Greeting(const Greeting&) = delete;
  Greeting& operator=(const Greeting&) = delete;

  struct {
    Random secret;
    int64_t rank;
  } body{};
  iovec part{&body, sizeof(body)};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{};
};

// Sends `own[r]` to each rank r, and returns what each has sent to this one.
template <typename T>
std::vector<T> Exchange(Transport& network, const std::vector<T>& own) {
  const at::Tensor sent = at::empty({network.size(), sizeof(T)}, at::kByte);
  std::memcpy(sent.data_ptr(), own.data(), sent.nbytes());
  const at::Tensor received = sent.clone();
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < network.size(); ++peer) {
    if (peer == network.rank()) continue;
    sends.push_back({peer, sent[peer]});
    receives.push_back({peer, received[peer]});
  }
  network.Start(std::move(sends), std::move(receives), kMeetingTag)->Wait();
  const T* const values = static_cast<const T*>(received.const_data_ptr());
  return {values, values + network.size()};
}

// `attach` is bind or connect. Returns no descriptor if that fails.
template <typename Attach>
Descriptor OpenSocket(const Random& name, Attach attach) {
  const std::string text = absl::StrCat("zerod-", absl::Hex(name[0]), "-", absl::Hex(name[1]));
  sockaddr_un address{.sun_family = AF_UNIX};
  text.copy(address.sun_path + 1, text.size());
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + text.size());
  Descriptor opened(socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0));
  if (attach(opened.get(), reinterpret_cast<const sockaddr*>(&address), length) != 0) {
    return Descriptor();
  }
  return opened;
}

Descriptor Greet(const Card& card, int own_rank, int own_memory) {
  if (card.name == Random{}) return Descriptor();
  Descriptor connection = OpenSocket(card.name, connect);
  Greeting greeting;
  greeting.body = {card.secret, own_rank};
  cmsghdr* const header = CMSG_FIRSTHDR(&greeting.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(int));
  std::memcpy(CMSG_DATA(header), &own_memory, sizeof(int));
  if (sendmsg(connection.get(), &greeting.message, MSG_NOSIGNAL) < 0) return Descriptor();
  return connection;
}

// Every rank's greeting is there by now, so a stranger who stays silent holds nothing up.
void AcceptGreetings(const Descriptor& listener, const Random& secret,
                     std::map<int, Neighbour>& neighbours) {
  while (true) {
    Descriptor connection(accept4(listener.get(), nullptr, nullptr, kFlags));
    if (!connection.valid()) return;
    Greeting greeting;
    const ssize_t length = recvmsg(connection.get(), &greeting.message, MSG_CMSG_CLOEXEC);
    const cmsghdr* const header = length < 0 ? nullptr : CMSG_FIRSTHDR(&greeting.message);
    if (header == nullptr || header->cmsg_type != SCM_RIGHTS) continue;
    int number = -1;
    std::memcpy(&number, CMSG_DATA(header), sizeof(number));
    Descriptor memory(number);
    const auto found = neighbours.find(static_cast<int>(greeting.body.rank));
    if (greeting.body.secret != secret || found == neighbours.end()) continue;
    found->second.in = std::move(connection);
    found->second.memory = std::move(memory);
  }
}

}  // namespace

std::map<int, Neighbour> MeetNeighbours(Transport& network, int own_memory) {
  Card own;
  Descriptor listener;
  if (own_memory >= 0 && getrandom(&own, sizeof(own), 0) == sizeof(own)) {
    listener = OpenSocket(own.name, bind);
  }
  const bool listens = listen(listener.get(), SOMAXCONN) == 0;
  const std::vector<Card> cards =
      Exchange(network, std::vector<Card>(network.size(), listens ? own : Card()));

  std::map<int, Neighbour> neighbours;
  std::vector<uint8_t> greeted(network.size());
  for (int peer = 0; listens && peer < network.size(); ++peer) {
    if (peer == network.rank()) continue;
    Descriptor connection = Greet(cards[peer], network.rank(), own_memory);
    if (!connection.valid()) continue;
    neighbours[peer].out = std::move(connection);
    greeted[peer] = 1;
  }
  const std::vector<uint8_t> greeted_by = Exchange(network, greeted);
  std::erase_if(neighbours, [&](const auto& entry) { return greeted_by[entry.first] == 0; });

  AcceptGreetings(listener, own.secret, neighbours);
  for (const auto& [peer, neighbour] : neighbours) {
    if (neighbour.in.valid()) continue;
    throw Error(absl::StrCat("cannot accept the connection of rank ", peer,
                             ": raise the limit on open files (ulimit -n)"));
  }
  return neighbours;
}

}  // namespace zerod
