// Makes sure that a rank has its job's files.

#ifndef ZEROD_WORKER_RANK_LINK_JOB_FILES_H_
#define ZEROD_WORKER_RANK_LINK_JOB_FILES_H_

#include "absl/status/status.h"
#include "worker/rank/link/coordinator_link.h"

namespace zerod {

// Downloads those that are in an object store, and puts their copies' paths into the job.
// PermissionDenied if another worker might do better, and InvalidArgument if none would.
absl::Status ReachJobFiles(RankAssignment& assignment);

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_LINK_JOB_FILES_H_
