#include "server/monitor/serve_monitor.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "host/environment.h"
#include "server/handlers.h"
#include "server/monitor/monitor.h"

namespace zerod {
namespace {

class CoordinatorView : public ClusterView {
 public:
  explicit CoordinatorView(Coordinator& coordinator) : coordinator_(coordinator) {}

  absl::StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request) const override {
    return coordinator_.CallAndWait(handlers::ListJobs, request);
  }
  absl::StatusOr<v1::GetJobResponse> GetJob(const v1::GetJobRequest& request) const override {
    return coordinator_.CallAndWait(handlers::GetJob, request);
  }
  absl::StatusOr<v1::ListWorkersResponse> ListWorkers() const override {
    return coordinator_.CallAndWait(handlers::ListWorkers, {});
  }
  absl::StatusOr<std::vector<v1::StepRecord>> ReadSteps(const std::string& job_id,
                                                        int64_t after_step,
                                                        size_t limit) const override {
    return coordinator_.store().ReadSteps(job_id, after_step, limit);
  }
  absl::StatusOr<std::vector<v1::JobEvent>> ReadEvents(const std::string& job_id,
                                                       int64_t after_event,
                                                       size_t limit) const override {
    return coordinator_.store().ReadEvents(job_id, after_event, limit);
  }

 private:
  Coordinator& coordinator_;
};

// "Every interface" is no place for a browser to go.
std::string BrowsableHost(const std::string& host) {
  return host == "0.0.0.0" || host == "[::]" ? HostName() : host;
}

}  // namespace

absl::StatusOr<RunningMonitor> ServeMonitor(Coordinator& coordinator, const Access& access,
                                            std::string_view address) {
  RunningMonitor monitor;
  if (address == "off") return monitor;
  const absl::StatusOr<Address> where = access.ListenAddress(address);
  if (!where.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("--http: ", where.status().message()));
  }
  monitor.view = std::make_unique<CoordinatorView>(coordinator);
  const auto check = [&access](std::string_view authorization) {
    return access.CheckHeader(authorization, Role::kViewer);
  };
  ZEROD_ASSIGN_OR_RETURN(monitor.server, HttpServer::Start({where->host, where->port,
                                                            access.certificate(), access.key()},
                                                           MonitorHandler(*monitor.view, check)));
  monitor.url = absl::StrCat(access.tls() ? "https://" : "http://", BrowsableHost(where->host), ":",
                             monitor.server->port(), "/");
  return monitor;
}

}  // namespace zerod
