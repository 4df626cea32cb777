#include "server/monitor/cluster_view.h"

#include <algorithm>
#include <utility>

#include "core/status_macros.h"

namespace zerod {

absl::StatusOr<std::vector<v1::Job>> CurrentJobs(const ClusterView& cluster, int newest) {
  constexpr int64_t kPage = 100;  // Steps wait while one is read.
  std::vector<v1::Job> jobs;
  v1::ListJobsRequest request;
  do {
    const int64_t left = newest - std::ssize(jobs);
    request.set_only_active(left <= 0);
    request.set_page_size(static_cast<int>(left <= 0 ? kPage : std::min(left, kPage)));
    ZEROD_ASSIGN_OR_RETURN(v1::ListJobsResponse page, cluster.ListJobs(request));
    for (v1::Job& job : *page.mutable_jobs()) jobs.push_back(std::move(job));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return jobs;
}

}  // namespace zerod
