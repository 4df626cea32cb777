// The JSON that the page's scripts fetch. They ship with it, so it is no interface for others.

#ifndef ZEROD_SERVER_MONITOR_PAGE_DATA_H_
#define ZEROD_SERVER_MONITOR_PAGE_DATA_H_

#include <string>

#include "absl/status/statusor.h"
#include "server/monitor/cluster_view.h"
#include "server/monitor/http_server.h"

namespace zerod {

// /api/cluster?search=WORDS         the jobs, in short, and how many workers there are
// /api/workers
// /api/job?id=ID
// /api/setup?id=ID                  its config, data and flags
// /api/log?id=ID&rank=N             the end of it
// /api/curves?id=ID&from=N&to=N     thinned; the range is optional
// /api/events?id=ID&after=N         the next few thousand
//
// NotFound for any other path or job, and InvalidArgument for a wrong number.
absl::StatusOr<std::string> PageData(const ClusterView& cluster, const HttpRequest& request);

}  // namespace zerod

#endif  // ZEROD_SERVER_MONITOR_PAGE_DATA_H_
