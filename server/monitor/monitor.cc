// The token travels only in a header. A URL ends up in proxies' logs, and a cookie goes to every
// port of a host, other users' too.

#include "server/monitor/monitor.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/monitor/metrics.h"
#include "server/monitor/page_data.h"
#include "server/monitor/page_files.h"

namespace zerod {
namespace {

int HttpStatus(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return 200;
    case absl::StatusCode::kInvalidArgument:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kNotFound:
      return 404;
    default:
      return 500;
  }
}

const char* ContentType(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  return name.ends_with(".svg") ? "image/svg+xml" : "text/html; charset=utf-8";
}

HttpResponse Respond(absl::StatusOr<std::string> body, const char* content_type = "") {
  if (body.ok()) return {200, content_type, *std::move(body)};
  return {HttpStatus(body.status()), "text/plain; charset=utf-8",
          absl::StrCat(body.status().message(), "\n")};
}

}  // namespace

HttpServer::Handler MonitorHandler(const ClusterView& cluster, ViewerCheck check) {
  return [&cluster, check = std::move(check)](const HttpRequest& request) -> HttpResponse {
    const absl::Status allowed = check(request.authorization);
    // These files hold nothing of the cluster. A browser cannot send the header with an address
    // that is typed, so the page is also the body of its own refusal, and asks for the token.
    const std::string_view name =
        request.path == "/" ? "index.html" : absl::StripPrefix(request.path, "/");
    if (const std::optional<std::string_view> file = PageFile(name)) {
      return {name == "index.html" ? HttpStatus(allowed) : 200, ContentType(name),
              std::string(*file)};
    }
    if (!allowed.ok()) return Respond(allowed);
    if (request.path == "/metrics") {
      return Respond(PrometheusMetrics(cluster), "text/plain; version=0.0.4; charset=utf-8");
    }
    return Respond(PageData(cluster, request), "application/json");
  };
}

}  // namespace zerod
