// Applies the scheduler's rules to the pool: who starts where, and what the others wait for.

#ifndef ZEROD_SERVER_POOL_PLACEMENT_H_
#define ZEROD_SERVER_POOL_PLACEMENT_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "server/jobs/job_table.h"
#include "server/pool/lineup.h"
#include "server/pool/worker_pool.h"

namespace zerod {

// Tells each job at the front its share of the pool, or sets its `waits_for`. For each that can
// start now, `start` must commit the change. Returns whether one did, which changes the shares.
bool PlaceJobs(Lineup& lineup, const WorkerPool& pool,
               absl::FunctionRef<void(JobEntry&, JobChange)> start);

// Why no connected worker could run a new job, going by its paths and its kind. Empty if one could,
// or if there is none.
std::string ObstacleTo(const v1::Job& job, const WorkerPool& pool);

// Null if no worker can prepare the job now.
const WorkerSession* ChoosePreparer(const JobEntry& entry, const WorkerPool& pool);
// For a job that no worker can prepare now.
std::string DescribeWaitForPreparer(const JobEntry& entry, const WorkerPool& pool);

// Whether the latest fault of that worker is to count against the worker alone: something points to
// it rather than to the job, and the pool has enough workers with a better record, free or not.
bool IsWorkersFault(const JobEntry& entry, const WorkerPool& pool, const Standing& standing);

// Whether enough workers are on hosts that have not missed a file of the job's.
bool CanRunElsewhere(const JobEntry& entry, const WorkerPool& pool);

}  // namespace zerod

#endif  // ZEROD_SERVER_POOL_PLACEMENT_H_
