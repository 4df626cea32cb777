// A small read-only HTTP server. It logs nothing, so no token can reach a log through it.

#ifndef ZEROD_SERVER_MONITOR_HTTP_SERVER_H_
#define ZEROD_SERVER_MONITOR_HTTP_SERVER_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"

namespace zerod {

struct HttpRequest {
  std::string path;
  std::map<std::string, std::string> query;
  std::string authorization;  // The header's value.
};

struct HttpResponse {
  int status = 200;
  std::string content_type;
  std::string body;
};

class HttpServer {
 public:
  // Gets each GET and HEAD, on several threads at once.
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  struct Options {
    std::string host;  // An IPv6 address is in brackets.
    int port = 0;      // 0 picks a free one.
    // The certificate and its key for a new connection, in PEM. Null: no TLS.
    std::function<std::pair<std::string, std::string>()> tls;
  };

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Options& options, Handler handler);
  ~HttpServer();

  int port() const { return port_; }

 private:
  class Protocol;

  HttpServer(std::unique_ptr<Protocol> server, int port);

  std::unique_ptr<Protocol> server_;
  int port_;
  std::thread acceptor_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_MONITOR_HTTP_SERVER_H_
