#include "server/monitor/http_server.h"

#include <sys/socket.h>

#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "httplib.h"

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

std::unique_ptr<httplib::Server> NewServer(const HttpServer::Options& options) {
  if (options.certificate.empty()) return std::make_unique<httplib::Server>();
  return std::make_unique<httplib::SSLServer>(
      httplib::SSLServer::PemMemory{.cert_pem = options.certificate.c_str(),
                                    .cert_pem_len = options.certificate.size(),
                                    .key_pem = options.key.c_str(),
                                    .key_pem_len = options.key.size()});
}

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

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Options& options,
                                                              Handler handler) {
  std::unique_ptr<httplib::Server> server = NewServer(options);
  if (!server->is_valid()) {
    return absl::InvalidArgumentError("the page cannot use this certificate and key");
  }
  server->new_task_queue = [] {
    return new httplib::ThreadPool(kFewestThreads, kMostThreads, kMostWaiting);
  };
  // An open connection holds a thread, so a few idle pages would shut the others out.
  server->set_keep_alive_max_count(1);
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

HttpServer::HttpServer(std::unique_ptr<httplib::Server> server, int port)
    : server_(std::move(server)), port_(port), acceptor_([this] { server_->listen_after_bind(); }) {
  server_->wait_until_ready();  // Before that, stop() does nothing.
}

HttpServer::~HttpServer() {
  server_->stop();
  acceptor_.join();
}

}  // namespace zerod
