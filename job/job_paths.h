// Holds a job's paths to a worker's roots.

#ifndef ZEROD_JOB_JOB_PATHS_H_
#define ZEROD_JOB_JOB_PATHS_H_

#include "absl/status/status.h"
#include "core/job_spec.h"
#include "host/sandbox/roots.h"

namespace zerod {

// PermissionDenied unless all that the job reads and writes lies in the roots, what its config
// names included. A new path in a JobSpec or in the config belongs here.
absl::Status CheckJobPaths(const JobSpec& job, const Roots& roots);

}  // namespace zerod

#endif  // ZEROD_JOB_JOB_PATHS_H_
