#include "server/monitor/http_connection.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <sys/socket.h>

#include <cerrno>
#include <deque>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/time/clock.h"

namespace zerod {
namespace {

constexpr size_t kMostSilent = 512;  // Beyond that, the oldest is closed.
constexpr size_t kLongestHead = 32 << 10;
constexpr absl::Duration kHeadWait = absl::Seconds(10);
constexpr int kReaderWaitMilliseconds = 5000;

BIO* NewStream(int socket, SSL_CTX* tls) {
  BIO* plain = BIO_new_socket(socket, BIO_NOCLOSE);
  return tls == nullptr ? plain : BIO_push(BIO_new_ssl(tls, /*client=*/0), plain);
}

}  // namespace

HttpConnection::HttpConnection(Descriptor socket, SSL_CTX* tls)
    : socket_(std::move(socket)), stream_(NewStream(socket_.get(), tls), BIO_free_all) {}

// In a handshake, a read may have to wait for room to write.
pollfd HttpConnection::Awaited() const {
  return {.fd = socket_.get(),
          .events = static_cast<int16_t>(BIO_should_write(stream_.get()) ? POLLOUT : POLLIN)};
}

HttpConnection::Head HttpConnection::Receive() {
  while (!absl::StrContains(head_, "\n\r\n") && !absl::StrContains(head_, "\n\n") &&
         head_.size() < kLongestHead) {
    char piece[4096];
    ERR_clear_error();
    const int size = BIO_read(stream_.get(), piece, sizeof piece);
    if (size <= 0) return BIO_should_retry(stream_.get()) ? Head::kPartial : Head::kBroken;
    head_.append(piece, size);
  }
  return Head::kWhole;
}

void HttpConnection::Send(std::string_view response) {
  while (!response.empty()) {
    ERR_clear_error();
    const int size = BIO_write(stream_.get(), response.data(), static_cast<int>(response.size()));
    if (size > 0) {
      response.remove_prefix(size);
    } else if (pollfd awaited = Awaited(); !BIO_should_retry(stream_.get()) ||
                                           poll(&awaited, 1, kReaderWaitMilliseconds) == 0) {
      return;
    }
  }
}

void HttpConnection::Accept(
    int listener, const std::function<SSL_CTX*()>& tls,
    const std::function<void(std::shared_ptr<HttpConnection>)>& on_request) {
  fcntl(listener, F_SETFL, O_NONBLOCK);
  std::deque<std::shared_ptr<HttpConnection>> silent;  // Oldest first.
  while (true) {
    std::vector<pollfd> awaited;
    awaited.reserve(silent.size() + 1);
    for (const auto& connection : silent) awaited.push_back(connection->Awaited());
    awaited.push_back({.fd = listener, .events = POLLIN});
    poll(awaited.data(), awaited.size(), silent.empty() ? -1 : 1000);

    for (size_t i = 0; i < silent.size(); ++i) {
      const Head head = awaited[i].revents != 0 ? silent[i]->Receive() : Head::kPartial;
      if (head == Head::kWhole) on_request(silent[i]);
      if (head != Head::kPartial || SteadyNow() - silent[i]->accepted_ > kHeadWait)
        silent[i].reset();
    }
    std::erase(silent, nullptr);

    if (awaited.back().revents == 0) continue;
    Descriptor socket(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket.valid() && errno == EINVAL) return;
    const bool no_descriptor = !socket.valid() && (errno == EMFILE || errno == ENFILE);
    if (socket.valid()) silent.emplace_back(new HttpConnection(std::move(socket), tls()));
    if (no_descriptor && silent.empty()) {
      absl::SleepFor(absl::Milliseconds(100));
    } else if (no_descriptor || silent.size() > kMostSilent) {
      silent.pop_front();
    }
  }
}

}  // namespace zerod
