#include "server/monitor/cluster_view.h"

#include <utility>

#include "core/status_macros.h"

namespace zerod {

absl::StatusOr<std::vector<v1::Job>> CurrentJobs(const ClusterView& cluster, int newest) {
  std::vector<v1::Job> jobs;
  v1::ListJobsRequest request;
  const auto take_page = [&]() -> absl::StatusOr<std::string> {
    ZEROD_ASSIGN_OR_RETURN(v1::ListJobsResponse page, cluster.ListJobs(request));
    for (v1::Job& job : *page.mutable_jobs()) {
      if (jobs.empty() || job.sequence() < jobs.back().sequence()) jobs.push_back(std::move(job));
    }
    return page.next_page_token();
  };
  request.set_page_size(newest);
  ZEROD_ASSIGN_OR_RETURN(const std::string more, take_page());
  if (more.empty()) return jobs;
  request.Clear();
  request.set_only_active(true);
  do {
    ZEROD_ASSIGN_OR_RETURN(*request.mutable_page_token(), take_page());
  } while (!request.page_token().empty());
  return jobs;
}

}  // namespace zerod
