// The kinds of task. Each runs on a thread that is confined to `roots`; Prepare() sees to that
// itself. proto/zerod/v1/worker.proto says what each is to do.

#ifndef ZEROD_WORKER_TASKS_TASKS_H_
#define ZEROD_WORKER_TASKS_TASKS_H_

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "host/sandbox/roots.h"
#include "host/stop_signals.h"
#include "worker/link/task_channel.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

struct TaskContext {
  const Roots& roots;
  TaskChannel& channel;
  StopSignals& signals;
  std::string rank_program;
  int worker_log = -1;
  v1::FinishTaskRequest result;

  // Returns `status`. An error is marked as one that another worker might not have.
  absl::Status Decline(absl::Status status) {
    result.set_declined(!status.ok());
    return status;
  }
  // That all of `path` is in the roots and, if it is to be read, on this host.
  absl::Status Reach(const std::filesystem::path& path, Roots::Access access);
};

absl::Status NotHere(const std::filesystem::path& path);

// `status`, of reading `checkpoint`. If that is gone, an error says who may have removed it.
absl::Status BlameRetention(const absl::Status& status, const std::filesystem::path& checkpoint);

// Moves the hub's cache into the roots, where the job's other workers find it too, and reads the
// hub's token while that is allowed. It changes the environment, so call it before any thread
// starts.
void SettleHubEnvironment(const v1::PrepareTask& task, const Roots& roots);

// That the folder is still its job's. One that this worker cannot read is left to the task.
absl::Status CheckFolder(const v1::JobFolder& folder, TaskContext& context);

absl::Status Prepare(const v1::PrepareTask& task, TaskContext& context);
absl::Status Export(const v1::ExportTask& task, TaskContext& context);
absl::Status Delete(const v1::DeleteTask& task, TaskContext& context);
absl::Status Read(const v1::ReadTask& task, TaskContext& context);
absl::Status List(const v1::ListTask& task, TaskContext& context);
absl::Status Sweep(const v1::JobFolder& folder, TaskContext& context);
absl::Status Purge(const v1::JobFolder& folder, const v1::PurgeTask& task, TaskContext& context);

}  // namespace zerod

#endif  // ZEROD_WORKER_TASKS_TASKS_H_
