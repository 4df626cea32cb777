// The answer to /metrics.

#ifndef ZEROD_SERVER_MONITOR_METRICS_H_
#define ZEROD_SERVER_MONITOR_METRICS_H_

#include <string>

#include "absl/status/statusor.h"
#include "server/monitor/cluster_view.h"

namespace zerod {

// An ended job has metrics while it is among so many of the newest, so that its end is scraped and
// the number of series does not grow with the history.
inline constexpr int kNewestJobsInMetrics = 20;

// The cluster as it is now, in Prometheus's text format 0.0.4.
absl::StatusOr<std::string> PrometheusMetrics(const ClusterView& cluster);

}  // namespace zerod

#endif  // ZEROD_SERVER_MONITOR_METRICS_H_
