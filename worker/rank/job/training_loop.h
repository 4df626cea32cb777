// The loop of every job that does not bring its own.

#ifndef ZEROD_WORKER_RANK_JOB_TRAINING_LOOP_H_
#define ZEROD_WORKER_RANK_JOB_TRAINING_LOOP_H_

#include <functional>

#include "worker/rank/job/workload.h"
#include "zerod/job.h"

namespace zerod {

// Collective. Takes the job's remaining steps, evaluates when that is due, and exports the result.
// `between_steps` is called before the first step and after each.
void RunTrainingLoop(Job& job, Workload& workload,
                     const std::function<void()>& between_steps = nullptr);

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_TRAINING_LOOP_H_
