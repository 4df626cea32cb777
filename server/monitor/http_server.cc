#include "server/monitor/http_server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "httplib.h"
#include "server/monitor/http_connection.h"

namespace zerod {
namespace {

// Those beyond the fewest end when they are idle.
constexpr size_t kFewestThreads = 4;
constexpr size_t kMostThreads = 16;
constexpr size_t kMostWaiting = 128;

// The page's own files and calls, and nothing else: no inline code, no frame, no string as markup.
constexpr char kContentPolicy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'";

// A connection keeps the context that it began with.
class Tls {
 public:
  explicit Tls(const HttpServer::Options& options) : get_(options.tls) {}

  // Null without TLS, or if there has never been a certificate that can be used.
  SSL_CTX* Context() {
    if (!get_) return nullptr;
    if (auto now = get_(); now != pem_) {
      pem_ = std::move(now);
      const auto& [certificate, key] = pem_;
      auto server = std::make_unique<httplib::SSLServer>(
          httplib::SSLServer::PemMemory{.cert_pem = certificate.c_str(),
                                        .cert_pem_len = certificate.size(),
                                        .key_pem = key.c_str(),
                                        .key_pem_len = key.size()});
      if (server->is_valid()) server_ = std::move(server);
    }
    return server_ ? static_cast<SSL_CTX*>(server_->tls_context()) : nullptr;
  }

 private:
  std::function<std::pair<std::string, std::string>()> get_;
  std::pair<std::string, std::string> pem_;
  std::unique_ptr<httplib::SSLServer> server_;  // Only for its context.
};

void Answer(const HttpServer::Handler& handler, const httplib::Request& request,
            httplib::Response& response) {
  if (request.method != "GET" && request.method != "HEAD") {
    response.status = httplib::MethodNotAllowed_405;
    response.set_header("Allow", "GET, HEAD");
    return;
  }
  HttpResponse answer = handler({request.path,
                                 {request.params.begin(), request.params.end()},
                                 request.get_header_value("Authorization")});
  response.status = answer.status;
  response.set_content(std::move(answer.body), answer.content_type);
  if (answer.status == httplib::Unauthorized_401) response.set_header("WWW-Authenticate", "Bearer");
}

// A request and its response, in memory.
class Exchange final : public httplib::Stream {
 public:
  explicit Exchange(std::string_view request) : request_(request) {}

  const std::string& response() const { return response_; }

  ssize_t read(char* data, size_t size) override {
    size = request_.copy(data, size);
    request_.remove_prefix(size);
    return static_cast<ssize_t>(size);
  }
  ssize_t write(const char* data, size_t size) override {
    response_.append(data, size);
    return static_cast<ssize_t>(size);
  }
  bool is_readable() const override { return true; }
  bool wait_readable() const override { return true; }
  bool wait_writable() const override { return true; }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return INVALID_SOCKET; }
  time_t duration() const override { return 0; }

 private:
  std::string_view request_;
  std::string response_;
};

}  // namespace

// The library's server, but for its loop, which gives each connection a thread from its start.
class HttpServer::Protocol final : public httplib::Server {
 public:
  explicit Protocol(Tls tls) : tls_(std::move(tls)) {}
  ~Protocol() override {
    if (svr_sock_ != INVALID_SOCKET) close(svr_sock_);
  }

  // Once it is bound, and until Stop().
  void Run() {
    httplib::ThreadPool threads(kFewestThreads, kMostThreads, kMostWaiting);
    HttpConnection::Accept(
        svr_sock_, [this] { return tls_.Context(); },
        [&](std::shared_ptr<HttpConnection> connection) {
          threads.enqueue([this, own = std::move(connection)] { Respond(*own); });
        });
    threads.shutdown();
  }
  void Stop() { shutdown(svr_sock_, SHUT_RDWR); }

 private:
  void Respond(HttpConnection& connection) {
    Exchange exchange(connection.head());
    bool closed = false;
    process_request(exchange, "", 0, "", 0, /*close_connection=*/true, closed, nullptr);
    connection.Send(exchange.response());
  }

  Tls tls_;
};

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Options& options,
                                                              Handler handler) {
  Tls tls(options);
  if (options.tls && tls.Context() == nullptr) {
    return absl::InvalidArgumentError("the page cannot use this certificate and key");
  }
  auto server = std::make_unique<Protocol>(std::move(tls));
  server->set_tcp_nodelay(true);
  // The library's default, SO_REUSEPORT, would let a second coordinator share the port unnoticed.
  server->set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  server->set_default_headers({{"Content-Security-Policy", kContentPolicy},
                               {"X-Content-Type-Options", "nosniff"},
                               {"Referrer-Policy", "no-referrer"},
                               {"Cache-Control", "no-store"}});
  // Before routing, so that no body is ever read.
  server->set_pre_routing_handler(
      [handler = std::move(handler)](const httplib::Request& request, httplib::Response& response) {
        Answer(handler, request, response);
        return httplib::Server::HandlerResponse::Handled;
      });

  const std::string host(absl::StripSuffix(absl::StripPrefix(options.host, "["), "]"));
  errno = 0;
  const int port = options.port == 0                          ? server->bind_to_any_port(host)
                   : server->bind_to_port(host, options.port) ? options.port
                                                              : -1;
  if (port < 0) {
    const std::string cause = errno == 0 ? "no such host" : std::generic_category().message(errno);
    return absl::UnavailableError(
        absl::StrCat("cannot serve the page on ", options.host, ":", options.port, ": ", cause));
  }
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(server), port));
}

HttpServer::HttpServer(std::unique_ptr<Protocol> server, int port)
    : server_(std::move(server)), port_(port), acceptor_([this] { server_->Run(); }) {}

HttpServer::~HttpServer() {
  server_->Stop();
  acceptor_.join();
}

}  // namespace zerod
