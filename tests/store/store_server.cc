#include "tests/store/store_server.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

constexpr std::string_view kSlowDown =
    "HTTP/1.1 503 Slow Down\r\nContent-Length: 36\r\nConnection: "
    "close\r\n\r\n<Error><Code>SlowDown</Code></Error>";

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

Descriptor NewTcpSocket() {
  Descriptor opened(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(opened.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return opened;
}

bool SendAll(int socket, std::string_view bytes) {
  return send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

}  // namespace

StoreServer::StoreServer(const std::filesystem::path& dir)
    : process_(
          Subprocess::Start({.argv = {SourcePath("tests/store/server"), dir}, .pipe_stdout = true})
              .value()),
      port_(std::stoi(process_->ReadLine(kProcessDeadline).value())) {}

Environment StoreVariables(int port, const std::filesystem::path& cache) {
  return {{"AWS_ENDPOINT_URL", absl::StrCat("http://127.0.0.1:", port)},
          {"AWS_ENDPOINT_URL_S3", ""},
          {"AWS_EC2_METADATA_DISABLED", "true"},
          {"AWS_CONFIG_FILE", "/dev/null"},
          {"AWS_SHARED_CREDENTIALS_FILE", "/dev/null"},
          {"AWS_REGION", "us-east-1"},
          {"AWS_ACCESS_KEY_ID", kTestAccessKey},
          {"AWS_SECRET_ACCESS_KEY", kTestSecretKey},
          {"AWS_SESSION_TOKEN", ""},
          {"no_proxy", "*"},
          {"ZEROD_CACHE", cache}};
}

FlakyLink::FlakyLink(int store_port) : store_port_(store_port), listener_(NewTcpSocket()) {
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener_.get(), generic, size) != 0 || listen(listener_.get(), SOMAXCONN) != 0 ||
      getsockname(listener_.get(), generic, &size) != 0) {
    throw std::runtime_error("cannot listen on loopback");
  }
  port_ = ntohs(address.sin_port);
  acceptor_ = std::jthread([this] {
    for (int client = 0; (client = TEMP_FAILURE_RETRY(
                              accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC))) >= 0;)
      relays_.emplace_back(
          [this, client](const std::stop_token& stop) { Relay(Descriptor(client), stop); });
  });
}

FlakyLink::~FlakyLink() { shutdown(listener_.get(), SHUT_RDWR); }

void FlakyLink::Relay(const Descriptor& client, const std::stop_token& stop) {
  const Descriptor store = NewTcpSocket();
  const sockaddr_in address = Loopback(store_port_);
  if (connect(store.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    return;
  std::string buffer(1 << 16, '\0');
  while (!stop.stop_requested()) {
    pollfd ends[] = {{client.get(), POLLIN}, {store.get(), POLLIN}};
    if (poll(ends, std::size(ends), /*timeout=*/100) <= 0) continue;
    const int from = ends[0].revents != 0 ? 0 : 1;
    const ssize_t size = recv(ends[from].fd, buffer.data(), buffer.size(), 0);
    if (size <= 0) return;
    const std::string_view bytes(buffer.data(), size);
    const bool throttles = mode_ == Mode::kThrottling && from == 0 &&
                           absl::StrContains(bytes, " HTTP/1.1\r\n") && ++requests_ % 4 == 0;
    if (throttles || mode_ == Mode::kDown) {
      ++refusals_;
      if (throttles) SendAll(client.get(), kSlowDown);
      return;
    }
    if (from == 1) bytes_from_store_ += size;
    if (!SendAll(ends[1 - from].fd, bytes)) return;
  }
}

}  // namespace zerod
