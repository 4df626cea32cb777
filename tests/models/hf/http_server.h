#ifndef ZEROD_TESTS_MODELS_HF_HTTP_SERVER_H_
#define ZEROD_TESTS_MODELS_HF_HTTP_SERVER_H_

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <functional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"

namespace zerod {

// Serves one request at a time, on a free loopback port. The handler turns the request's text into
// the response's. If that is empty, the server stays silent until the client gives up.
class FakeHttpServer {
 public:
  using Handler = std::function<std::string(const std::string&)>;

  explicit FakeHttpServer(Handler handler) : handler_(std::move(handler)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    if (bind(listener_, generic, size) != 0 || listen(listener_, 8) != 0 ||
        getsockname(listener_, generic, &size) != 0) {
      throw std::system_error(errno, std::generic_category());
    }
    url_ = absl::StrCat("http://127.0.0.1:", ntohs(address.sin_port));
    thread_ = std::thread(&FakeHttpServer::Serve, this);
  }

  ~FakeHttpServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  const std::string& url() const { return url_; }

 private:
  void Serve() {
    for (int client = 0; (client = accept(listener_, nullptr, nullptr)) >= 0; close(client)) {
      std::string request;
      char byte = 0;
      while (!request.ends_with("\r\n\r\n") && read(client, &byte, 1) == 1) request += byte;
      if (request.empty()) continue;
      const std::string response = handler_(request);
      send(client, response.data(), response.size(), MSG_NOSIGNAL);
      while (response.empty() && read(client, &byte, 1) == 1) {
      }
    }
  }

  Handler handler_;
  int listener_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string url_;
  std::thread thread_;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_MODELS_HF_HTTP_SERVER_H_
