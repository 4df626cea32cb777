// A rank's calls to the coordinator. No gRPC type shows here, so LibTorch code can include it.

#ifndef ZEROD_WORKER_RANK_COORDINATOR_LINK_H_
#define ZEROD_WORKER_RANK_COORDINATOR_LINK_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "core/step_rule.h"

namespace zerod {

struct RankAssignment {
  JobSpec job;
  StepState state;  // Where this generation starts.
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  bool loopback = true;  // The coordinator is on loopback, so every peer is on this host.
};

struct RankResult {
  std::string weights_hash;
  int64_t peak_rss_bytes = 0;
};

class CoordinatorLink {
 public:
  // Joins the generation that the worker started this process for, as its environment says.
  static absl::StatusOr<std::unique_ptr<CoordinatorLink>> FromEnvironment();

  virtual ~CoordinatorLink() = default;

  virtual const RankAssignment& assignment() const = 0;

  // The generation's key-value store, where its ranks meet. Get waits until the key is set.
  virtual absl::Status StoreSet(const std::string& key, const std::string& value) = 0;
  virtual absl::StatusOr<std::string> StoreGet(const std::string& key) = 0;

  // Returns when every rank has reported and the decision is stored.
  virtual absl::StatusOr<StepDecision> ReportStep(const StepReport& report) = 0;

  // The job succeeds when every rank has called this; rank 0 calls it with the result written.
  virtual absl::Status Finish(const RankResult& result) = 0;

  // Fails the job. Unavailable means that a peer was lost: an echo, which the coordinator replaces
  // with the first cause if it learns one. InvalidArgument means that the user's input was wrong.
  virtual absl::Status Fail(const absl::Status& cause) = 0;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_COORDINATOR_LINK_H_
