// A job's config and spec, made to fit in memory and to continue an earlier job.

#ifndef ZEROD_JOB_PREPARE_RESOLVE_JOB_H_
#define ZEROD_JOB_PREPARE_RESOLVE_JOB_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "core/worker_counts.h"
#include "job/plan/resolve_config.h"
#include "job/prepare/train_options.h"

namespace zerod {

struct PreparedJob {
  // `spec` at the earlier job's length, so that a schedule that only grew is no difference.
  JobSpec comparable() const {
    JobSpec job = spec;
    job.config_json = comparable_config;
    return job;
  }

  JobSpec spec;
  std::string comparable_config;
  std::string plan;  // A line on what will run, and one or two on the data.
  std::vector<std::string> warnings;
};

// Finds a wrong key, or a model that would not fit with any rows, before the weights are fetched
// and the data is read.
absl::Status CheckWithoutData(const std::optional<JobSpec>& earlier, ConfigRequest request);

// The part of PrepareJob() that is the same for every workload. `request` already describes the
// model and the data, and `job.spec` has its workload and fingerprints. This fills in the rest of
// `job`, except its plan.
absl::StatusOr<TrainConfig> ResolveJob(const TrainOptions& options, ConfigRequest request,
                                       const std::optional<JobSpec>& earlier, PreparedJob& job,
                                       std::optional<int> least_workers = {});

// The numbers of workers on which `config` fits in memory, for `zerod resize`.
WorkerCounts FittingWorkers(const TrainOptions& options, ConfigRequest request,
                            const TrainConfig& config);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_RESOLVE_JOB_H_
