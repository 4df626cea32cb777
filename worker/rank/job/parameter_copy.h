// A running job's answer to `zerod param`.

#ifndef ZEROD_WORKER_RANK_JOB_PARAMETER_COPY_H_
#define ZEROD_WORKER_RANK_JOB_PARAMETER_COPY_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "worker/rank/link/coordinator_link.h"

namespace zerod {

class EngineState;

// Collective, and between steps. Rank 0 writes the parameter of that name or alias to a file with
// no name in `dir`, so that neither its size nor its reader's pace matters to the job: a few MiB
// are in memory at a time. Only rank 0's result means anything.
absl::StatusOr<TensorCopy> CopyParameter(EngineState& state, const std::string& name,
                                         const std::filesystem::path& dir);

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_PARAMETER_COPY_H_
