// Starts the HTTP server of the page and the metrics, for a coordinator.

#ifndef ZEROD_SERVER_MONITOR_SERVE_MONITOR_H_
#define ZEROD_SERVER_MONITOR_SERVE_MONITOR_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "rpc/access.h"
#include "server/coordinator.h"
#include "server/monitor/cluster_view.h"
#include "server/monitor/http_server.h"

namespace zerod {

// Serves the page and the metrics until it is destroyed.
struct RunningMonitor {
  std::unique_ptr<ClusterView> view;
  std::unique_ptr<HttpServer> server;
  std::string url;
};

// `address` is HOST:PORT, under the same rules as the coordinator's own, or "off", which gives an
// empty result. The first two arguments must outlive the result.
absl::StatusOr<RunningMonitor> ServeMonitor(Coordinator& coordinator, const LiveAccess& access,
                                            std::string_view address);

}  // namespace zerod

#endif  // ZEROD_SERVER_MONITOR_SERVE_MONITOR_H_
