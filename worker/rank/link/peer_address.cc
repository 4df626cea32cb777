#include "worker/rank/link/peer_address.h"

#include <netdb.h>
#include <sys/socket.h>

#include <cerrno>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "storage/descriptor.h"

namespace zerod {
namespace {

bool IsLoopback(std::string_view ip) { return ip.starts_with("127.") || ip == "::1"; }

// Asks the routing table: connecting a datagram socket sends nothing.
absl::StatusOr<std::string> AddressTowards(const std::string& ip) {
  const addrinfo wanted{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM};
  addrinfo* remote = nullptr;
  if (getaddrinfo(ip.c_str(), "9", &wanted, &remote) != 0) {
    return absl::InternalError(absl::StrCat("'", ip, "' is not an IP address"));
  }
  const absl::Cleanup release = [remote] { freeaddrinfo(remote); };
  const Descriptor probe(socket(remote->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* local = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  char text[NI_MAXHOST];
  if (!probe.valid() || connect(probe.get(), remote->ai_addr, remote->ai_addrlen) != 0 ||
      getsockname(probe.get(), local, &size) != 0 ||
      getnameinfo(local, size, text, sizeof text, nullptr, 0, NI_NUMERICHOST) != 0) {
    return absl::InternalError(absl::ErrnoToStatus(errno, "no route to " + ip).message());
  }
  return text;
}

}  // namespace

absl::StatusOr<std::string> OwnAddress(const RankAssignment& assignment) {
  return IsLoopback(assignment.coordinator_ip) ? "" : AddressTowards(assignment.coordinator_ip);
}

absl::StatusOr<std::string> ChoosePeerAddress(CoordinatorLink& link) {
  const RankAssignment& assignment = link.assignment();
  std::string loopback = "127.0.0.1";
  if (assignment.world_size == 1) return loopback;
  ZEROD_ASSIGN_OR_RETURN(std::string own, OwnAddress(assignment));
  if (own.empty()) own = loopback;
  ZEROD_RETURN_IF_ERROR(link.StoreSet(absl::StrCat("address/", assignment.rank), own));
  for (int peer = 0; own == loopback && peer < assignment.world_size; ++peer) {
    ZEROD_ASSIGN_OR_RETURN(const std::string other, link.StoreGet(absl::StrCat("address/", peer)));
    if (other != loopback) return AddressTowards(other);
  }
  return own;
}

}  // namespace zerod
