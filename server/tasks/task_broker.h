// The work that workers and ranks do for the coordinator: who does each task, and how it ends. Only
// a preparation outlives the coordinator; the others end with the call that waits for them.

#ifndef ZEROD_SERVER_TASKS_TASK_BROKER_H_
#define ZEROD_SERVER_TASKS_TASK_BROKER_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/jobs/job_table.h"
#include "server/pool/worker_pool.h"
#include "server/tasks/relay.h"

namespace zerod {

struct TaskEntry {
  v1::Task work;            // Only its id, for a tensor: the ranks send that, and no `worker`.
  JobEntry* job = nullptr;  // The one that is prepared, or whose tensor is read.
  Needs needs;
  v1::WorkerId worker;
  bool reads_log = false;
  // `result` is what the worker said. It is null if that was lost, and never with an OK `status`.
  std::function<void(const absl::Status& status, const v1::FinishTaskRequest* result)> on_end;
  // A task's chunks go to one of these, if it sends any.
  std::function<void(std::string_view line)> on_progress;
  std::shared_ptr<Relay> relay;

  Refusals refusals;
  absl::Duration absent;  // For how long its worker has not been connected.
};

class TaskBroker {
 public:
  TaskBroker(WorkerPool& pool, Lease lease) : pool_(pool), lease_(lease) {}

  // Random, so that a worker cannot take a task from before a restart for a new one.
  uint64_t NewId() { return std::uniform_int_distribution<uint64_t>(1)(entropy_); }

  // For a caller, within the limits. The task goes to its `worker` or, if it has none, to one that
  // meets its needs.
  absl::Status Start(TaskEntry entry);
  // The same, for a task whose chunks the caller reads.
  absl::StatusOr<std::shared_ptr<Relay>> StartRelay(TaskEntry entry);
  absl::StatusOr<std::shared_ptr<Relay>> ReadTensor(JobEntry& job, std::string_view name);
  // Its reader has left.
  void CloseRelay(Relay& relay);
  // After an error, `reply` is not called.
  absl::Status PutChunk(const v1::RelayChunkRequest& chunk, Reply<v1::RelayChunkResponse> reply);

  // For a task with its id and its worker. Workers learn of all that follows at the pool's next
  // Announce().
  void Add(TaskEntry entry);
  // Without calling its `on_end`.
  TaskEntry Withdraw(uint64_t id);
  // Withdraws the job's preparation, and fails the reads of its tensors.
  void WithdrawTasksOf(const JobEntry& job);
  // A task that its worker declined moves on to the next. An unknown one is ignored.
  void End(uint64_t id, const absl::Status& status, const v1::FinishTaskRequest* result = nullptr);
  // Gives a worker that has connected again the tasks that it had.
  void Resume(const v1::WorkerId& worker);
  // Ends the tasks whose reader or worker has been away for too long.
  void Tick(absl::Duration listened);

  // Whether a token of that scope may speak for the task. Any may for one that is withdrawn, and
  // changes nothing.
  bool IsInScope(uint64_t id, std::string_view scope) const;
  std::vector<std::string> CheckpointsBeingExported() const;

 private:
  std::vector<uint64_t> Where(absl::FunctionRef<bool(TaskEntry&)> test);
  absl::Status CheckRoom();

  WorkerPool& pool_;
  const Lease lease_;
  std::map<uint64_t, TaskEntry> tasks_;
  std::random_device entropy_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_TASKS_TASK_BROKER_H_
