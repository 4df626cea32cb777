#include "server/monitor/serve_monitor.h"

#include <chrono>
#include <future>
#include <memory>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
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
  absl::StatusOr<std::string> ReadLog(const v1::ReadLogRequest& request) const override {
    constexpr std::chrono::seconds kPatience(10);
    const Stream<v1::ReadLogResponse> stream = coordinator_.Open(handlers::ReadLog, request);
    const absl::Cleanup close = stream.close;
    const auto first = std::make_shared<std::promise<absl::StatusOr<v1::ReadLogResponse>>>();
    auto chunk = first->get_future();
    stream.next([first](auto answer) { first->set_value(std::move(answer)); });
    if (chunk.wait_for(kPatience) != std::future_status::ready)
      return absl::DeadlineExceededError("the worker has not sent the log in time");
    ZEROD_ASSIGN_OR_RETURN(const v1::ReadLogResponse response, chunk.get());
    return response.data();
  }

 private:
  Coordinator& coordinator_;
};

// "Every interface" is no place for a browser to go.
std::string BrowsableHost(const std::string& host) {
  return host == "0.0.0.0" || host == "[::]" ? HostName() : host;
}

}  // namespace

absl::StatusOr<RunningMonitor> ServeMonitor(Coordinator& coordinator, const LiveAccess& access,
                                            std::string_view address) {
  RunningMonitor monitor;
  if (address == "off") return monitor;
  const absl::StatusOr<Address> where = access.current()->ListenAddress(address);
  if (!where.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("--http: ", where.status().message()));
  }
  monitor.view = std::make_unique<CoordinatorView>(coordinator);
  const auto check = [&](std::string_view authorization) {
    return coordinator.CheckViewer(access.current()->Identify(authorization));
  };
  HttpServer::Options options{where->host, where->port};
  if (access.current()->tls()) {
    options.tls = [&access] {
      const std::shared_ptr<const Access> now = access.current();
      return std::pair(now->certificate(), now->key());
    };
  }
  ZEROD_ASSIGN_OR_RETURN(monitor.server,
                         HttpServer::Start(options, MonitorHandler(*monitor.view, check)));
  monitor.url = absl::StrCat(options.tls ? "https://" : "http://", BrowsableHost(where->host), ":",
                             monitor.server->port(), "/");
  return monitor;
}

}  // namespace zerod
