// The monitor's read-only view of the coordinator.

#ifndef ZEROD_SERVER_MONITOR_CLUSTER_VIEW_H_
#define ZEROD_SERVER_MONITOR_CLUSTER_VIEW_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "zerod/v1/control.pb.h"

namespace zerod {

// All that the page and the metrics can reach of a coordinator: nothing here changes it.
// Thread-safe.
class ClusterView {
 public:
  virtual ~ClusterView() = default;

  // As in control.proto.
  virtual absl::StatusOr<v1::ListJobsResponse> ListJobs(
      const v1::ListJobsRequest& request) const = 0;
  virtual absl::StatusOr<v1::GetJobResponse> GetJob(const v1::GetJobRequest& request) const = 0;
  virtual absl::StatusOr<v1::ListWorkersResponse> ListWorkers() const = 0;
  // Only the first chunk.
  virtual absl::StatusOr<std::string> ReadLog(const v1::ReadLogRequest& request) const = 0;

  // As in JobStore. No step waits for these, and a job may roll back between two calls.
  virtual absl::StatusOr<std::vector<v1::StepRecord>> ReadSteps(const std::string& job_id,
                                                                int64_t after_step,
                                                                size_t limit) const = 0;
  virtual absl::StatusOr<std::vector<v1::JobEvent>> ReadEvents(const std::string& job_id,
                                                               int64_t after_event,
                                                               size_t limit) const = 0;
};

// Every job that has not ended, and those among the `newest` that have. Newest first.
absl::StatusOr<std::vector<v1::Job>> CurrentJobs(const ClusterView& cluster, int newest);

}  // namespace zerod

#endif  // ZEROD_SERVER_MONITOR_CLUSTER_VIEW_H_
