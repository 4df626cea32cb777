// What the coordinator answers over HTTP: the page, its data, and /metrics.

#ifndef ZEROD_SERVER_MONITOR_MONITOR_H_
#define ZEROD_SERVER_MONITOR_MONITOR_H_

#include <functional>
#include <string_view>

#include "absl/status/status.h"
#include "server/monitor/cluster_view.h"
#include "server/monitor/http_server.h"

namespace zerod {

// Takes an Authorization header. Unauthenticated or PermissionDenied unless it allows viewing.
using ViewerCheck = std::function<absl::Status(std::string_view authorization)>;

// `cluster` must outlive the handler.
HttpServer::Handler MonitorHandler(const ClusterView& cluster, ViewerCheck check);

}  // namespace zerod

#endif  // ZEROD_SERVER_MONITOR_MONITOR_H_
