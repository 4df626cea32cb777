// Tasks: which worker does each, and how it ends. Only a PrepareTask outlives the coordinator; the
// others end with the call that waits for them.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "rpc/rpc.h"
#include "server/coordinator.h"

namespace zerod {

uint64_t Coordinator::NewTaskId() { return std::uniform_int_distribution<uint64_t>(1)(entropy_); }

absl::Status Coordinator::CheckRoomForTask() const {
  const auto has_caller = [](const auto& task) { return !task.second.order.has_prepare(); };
  if (std::cmp_less(std::ranges::count_if(tasks_, has_caller), kMaxTasks)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the workers are busy with ", kMaxTasks,
                                                   " calls like this one, which is the limit"));
}

WorkerSession* Coordinator::ChooseWorker(const Needs& needs, const Refusals& refusals,
                                         bool to_prepare) const {
  const auto prepares = [this](uint64_t id) {
    mutex_.AssertHeld();
    return tasks_.at(id).order.has_prepare();
  };
  WorkerSession* best = nullptr;
  std::pair<size_t, bool> least_load;
  for (const auto& [name, session] : sessions_) {
    const std::pair load(session->tasks.size(), seats_.contains(name));
    if (session->retiring || (best != nullptr && load >= least_load) ||
        refusals.contains({name, session->worker.incarnation()}) ||
        (to_prepare && std::ranges::any_of(session->tasks, prepares)) ||
        !needs.Lack(session->info).empty()) {
      continue;
    }
    best = session.get();
    least_load = load;
  }
  return best;
}

absl::Status Coordinator::StartTask(TaskEntry task) {
  ZEROD_RETURN_IF_ERROR(CheckRoomForTask());
  if (task.worker.name().empty()) {
    const WorkerSession* worker = ChooseWorker(task.needs, {}, /*to_prepare=*/false);
    if (worker == nullptr) {
      const WorkerSession* any = ChooseWorker({}, {}, /*to_prepare=*/false);
      return absl::FailedPreconditionError(absl::StrCat(
          "a worker has to do this, and ",
          any == nullptr
              ? "none is connected"
              : absl::StrCat("none can: ", any->worker.name(), " ", task.needs.Lack(any->info))));
    }
    task.worker = worker->worker;
  }
  if (task.order.id() == 0) task.order.set_id(NewTaskId());
  ListTask(std::move(task));
  TellWorkers();
  return absl::OkStatus();
}

void Coordinator::ListTask(TaskEntry task) {
  const uint64_t id = task.order.id();
  if (WorkerSession* session = FindSession(task.worker)) {
    session->tasks.insert(id);
    session->has_news = true;
  }
  tasks_[id] = std::move(task);
}

TaskEntry Coordinator::UnlistTask(uint64_t id) {
  TaskEntry task = std::move(tasks_.extract(id).mapped());
  if (WorkerSession* session = FindSession(task.worker)) {
    session->tasks.erase(id);
    session->has_news = true;
  }
  return task;
}

void Coordinator::EndTask(uint64_t id, const absl::Status& status,
                          const v1::FinishTaskRequest* result) {
  if (!tasks_.contains(id)) return;
  TaskEntry task = UnlistTask(id);
  if (task.order.has_prepare()) {
    EndPreparing(task, status, result);
    return;
  }
  // A task with no needs was for that one worker.
  const bool anybodys = !task.needs.reads.empty() || !task.needs.writes.empty();
  if (!status.ok() && result != nullptr && result->declined() && anybodys &&
      !(task.relay && task.relay->started())) {
    task.refusals[{task.worker.name(), task.worker.incarnation()}] = status;
    if (const WorkerSession* next = ChooseWorker(task.needs, task.refusals, /*to_prepare=*/false)) {
      task.worker = next->worker;
      // A new id, so that a repeat of the refusal is not taken for the next worker's.
      task.order.set_id(NewTaskId());
      if (task.relay) task.relay->set_task_id(task.order.id());
      ListTask(std::move(task));
      return;
    }
  }
  if (task.job != nullptr) task.job->machine.WithdrawParameter(id);
  if (task.relay) task.relay->End(status);
  if (!task.on_end) return;
  if (status.ok() && result != nullptr) {
    task.on_end(*result);
  } else {
    task.on_end(status);
  }
}

std::vector<uint64_t> Coordinator::TasksWhere(const std::function<bool(TaskEntry&)>& test) {
  std::vector<uint64_t> ids;
  for (auto& [id, task] : tasks_) {
    if (test(task)) ids.push_back(id);
  }
  return ids;
}

void Coordinator::DropTasksOfPastGeneration(JobEntry& entry) {
  for (const uint64_t id : TasksWhere([&](const TaskEntry& task) { return task.job == &entry; })) {
    if (const TaskEntry task = UnlistTask(id); task.relay) {
      task.relay->End(absl::AbortedError("the job's generation ended before the tensor was sent"));
    }
  }
}

void Coordinator::TickTasks(absl::Duration listened) {
  for (const uint64_t id : TasksWhere([&](TaskEntry& task) {
         return task.relay && task.relay->Tick(listened) > lease_.reader_wait();
       })) {
    EndTask(id, absl::DeadlineExceededError(absl::StrCat(
                    "the caller took nothing for ", absl::FormatDuration(lease_.reader_wait()))));
  }
  // After a restart, a preparer has a lease to connect again.
  for (const uint64_t id : TasksWhere([&](TaskEntry& task) {
         mutex_.AssertHeld();
         if (task.order.has_prepare() && FindSession(task.worker) == nullptr)
           task.absent += listened;
         return task.absent > lease_.length;
       })) {
    EndTask(id, absl::AbortedError(tasks_.at(id).worker.name() +
                                   " did not come back after the coordinator's restart"));
  }
}

absl::Status Coordinator::RelayChunk(const v1::RelayChunkRequest& request,
                                     Reply<v1::RelayChunkResponse> reply) {
  if (std::cmp_greater(request.data().size(), kMaxChunkBytes)) {
    return absl::InvalidArgumentError(absl::StrCat("the chunk has ", request.data().size(),
                                                   " bytes, and the limit is ", kMaxChunkBytes));
  }
  const absl::MutexLock lock(mutex_);
  const auto found = tasks_.find(request.task_id());
  if (found == tasks_.end()) return absl::NotFoundError("the task was withdrawn");
  const TaskEntry& task = found->second;
  if (task.relay) return task.relay->Put(request, std::move(reply));
  if (!task.order.has_prepare()) return absl::InvalidArgumentError("that task sends no chunks");
  task.job->preparer_says = request.data().substr(0, kMaxMessageBytes);
  Prepare(*task.job);
  task.job->watchers.Wake();
  reply(v1::RelayChunkResponse());
  return absl::OkStatus();
}

absl::StatusOr<v1::FinishTaskResponse> Coordinator::FinishTask(
    const v1::FinishTaskRequest& request) {
  const absl::MutexLock lock(mutex_);
  EndTask(request.task_id(),
          request.code() == 0 ? absl::OkStatus() : ReportedError(request.code(), request.message()),
          &request);
  Schedule();
  return v1::FinishTaskResponse();
}

void Coordinator::Close(Relay& relay) {
  const absl::MutexLock lock(mutex_);
  const absl::Status left = absl::CancelledError("the caller has left");
  const bool listed = tasks_.contains(relay.task_id());
  EndTask(relay.task_id(), left);
  relay.End(left);
  if (listed) TellWorkers();
}

}  // namespace zerod
