#include "worker/replicas/wire.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "host/unix_socket.h"
#include "rpc/tokens.h"
#include "storage/files.h"

namespace zerod {
namespace {

// Bytes, and perhaps room for a descriptor.
struct Packet {
  Packet(std::span<char> bytes, bool with_descriptor) : part{bytes.data(), bytes.size()} {
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = with_descriptor ? control : nullptr;
    message.msg_controllen = with_descriptor ? sizeof control : 0;
  }
  Packet(const Packet&) = delete;
  Packet& operator=(const Packet&) = delete;

  iovec part;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{};
};

void SetOption(const Descriptor& socket, int level, int option, const auto& value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

std::string SocketName(const std::string& store) { return "zerod-replicas-" + store; }

absl::Status Broken(ssize_t result) {
  if (result == 0) return absl::UnavailableError("it has closed the connection");
  return absl::UnavailableError(errno == EAGAIN || errno == EINPROGRESS ? "it does not answer"
                                                                        : std::strerror(errno));
}

}  // namespace

Nonce Proof(std::string_view key, std::string_view store, const Nonce& nonce) {
  Nonce proof{};
  Hmac(key, absl::StrCat(store, AsBytes(std::span(nonce)))).copy(proof.data(), proof.size());
  return proof;
}

absl::StatusOr<Wire> Wire::Connect(const std::string& store, const std::string& host,
                                   absl::Duration timeout) {
  Wire local(Descriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)));
  local.SetTimeout(timeout);
  if (AttachByName(local.socket_, SocketName(store), connect)) return local;

  const addrinfo wanted{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* address = nullptr;
  if (getaddrinfo(host.c_str(), store.substr(0, store.find('-')).c_str(), &wanted, &address) != 0)
    return absl::UnavailableError("it has no valid address");
  const absl::Cleanup release = [address] { freeaddrinfo(address); };
  Wire remote(Descriptor(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0)));
  remote.SetTimeout(timeout);
  if (connect(remote.socket_.get(), address->ai_addr, address->ai_addrlen) != 0) return Broken(-1);
  return remote;
}

absl::StatusOr<Descriptor> Wire::ListenOnTcp(bool only_loopback, int& port) {
  constexpr int kType = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;
  // Both kinds of address have the port in one place. One for IPv6 serves IPv4 too.
  sockaddr_in6 any{.sin6_family = AF_INET6};
  sockaddr_in four{.sin_family = AF_INET,
                   .sin_addr = {htonl(only_loopback ? INADDR_LOOPBACK : INADDR_ANY)}};
  Descriptor listener(only_loopback ? -1 : socket(AF_INET6, kType, 0));
  const bool has_six = listener.valid();
  if (has_six) {
    SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else {
    listener = Descriptor(socket(AF_INET, kType, 0));
  }
  auto* address = has_six ? reinterpret_cast<sockaddr*>(&any) : reinterpret_cast<sockaddr*>(&four);
  socklen_t size = has_six ? sizeof any : sizeof four;
  if (bind(listener.get(), address, size) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), address, &size) != 0) {
    return absl::ErrnoToStatus(errno, "cannot listen for replicas");
  }
  port = ntohs(has_six ? any.sin6_port : four.sin_port);
  return listener;
}

absl::StatusOr<Descriptor> Wire::ListenOnHost(const std::string& store) {
  Descriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (AttachByName(listener, SocketName(store), bind) && listen(listener.get(), SOMAXCONN) == 0)
    return listener;
  return absl::ErrnoToStatus(errno, "cannot listen for replicas");
}

Wire::Wire(Descriptor socket) : socket_(std::move(socket)) {
  if (is_local()) return;
  SetOption(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(socket_, SOL_SOCKET, SO_KEEPALIVE, 1);  // A host that has vanished closes nothing.
}

void Wire::SetTimeout(absl::Duration timeout) const { SetSocketTimeout(socket_, timeout); }

bool Wire::is_local() const {
  int domain = 0;
  socklen_t size = sizeof domain;
  return getsockopt(socket_.get(), SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 && domain == AF_UNIX;
}

void Wire::Shutdown() const { shutdown(socket_.get(), SHUT_RDWR); }

absl::Status Wire::Send(std::string_view bytes, int attached) const {
  for (; !bytes.empty(); attached = -1) {
    Packet packet({const_cast<char*>(bytes.data()), bytes.size()}, attached >= 0);
    if (cmsghdr* const header = CMSG_FIRSTHDR(&packet.message)) {
      header->cmsg_level = SOL_SOCKET;
      header->cmsg_type = SCM_RIGHTS;
      header->cmsg_len = CMSG_LEN(sizeof attached);
      std::memcpy(CMSG_DATA(header), &attached, sizeof attached);
    }
    const ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(socket_.get(), &packet.message, MSG_NOSIGNAL));
    if (sent <= 0) return Broken(sent);
    bytes.remove_prefix(sent);
  }
  return absl::OkStatus();
}

absl::Status Wire::SendFile(int file, int64_t offset, int64_t bytes) const {
  sigset_t broken_pipe;  // It has no MSG_NOSIGNAL, so the calling thread does without that signal.
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
  for (off_t at = offset; at < offset + bytes;) {
    const ssize_t sent =
        TEMP_FAILURE_RETRY(sendfile(socket_.get(), file, &at, offset + bytes - at));
    if (sent <= 0) return Broken(sent);
  }
  return absl::OkStatus();
}

absl::Status Wire::Receive(std::span<char> out, Descriptor* attached) const {
  while (!out.empty()) {
    Packet packet(out, attached != nullptr);
    const ssize_t got =
        TEMP_FAILURE_RETRY(recvmsg(socket_.get(), &packet.message, MSG_CMSG_CLOEXEC));
    if (got <= 0) return Broken(got);
    const cmsghdr* const header = CMSG_FIRSTHDR(&packet.message);
    if (attached != nullptr && header != nullptr && header->cmsg_type == SCM_RIGHTS) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(header), sizeof number);
      *attached = Descriptor(number);
    }
    out = out.subspan(got);
  }
  return absl::OkStatus();
}

absl::StatusOr<Descriptor> NewMemoryFile() {
  Descriptor file(memfd_create("zerod-replica", MFD_CLOEXEC));
  if (!file.valid()) return absl::ErrnoToStatus(errno, "cannot allocate memory for a replica");
  return file;
}

absl::Status WriteToMemoryFile(const Descriptor& file, int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written =
        TEMP_FAILURE_RETRY(pwrite(file.get(), bytes.data(), bytes.size(), offset));
    if (written < 0) return absl::ErrnoToStatus(errno, "cannot allocate memory for a replica");
    bytes.remove_prefix(written);
    offset += written;
  }
  return absl::OkStatus();
}

}  // namespace zerod
