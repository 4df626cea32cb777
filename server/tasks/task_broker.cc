#include "server/tasks/task_broker.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "rpc/rpc.h"
#include "rpc/tokens.h"
#include "server/jobs/limits.h"

namespace zerod {

std::vector<uint64_t> TaskBroker::Where(absl::FunctionRef<bool(TaskEntry&)> test) {
  std::vector<uint64_t> ids;
  for (auto& [id, entry] : tasks_) {
    if (test(entry)) ids.push_back(id);
  }
  return ids;
}

absl::Status TaskBroker::CheckRoom() {
  const auto has_caller = [](const TaskEntry& entry) { return !entry.work.has_prepare(); };
  if (Where(has_caller).size() < kMaxTasks) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the workers are busy with ", kMaxTasks,
                                                   " calls like this one, which is the limit"));
}

absl::Status TaskBroker::Start(TaskEntry entry) {
  const auto reads_log = [](const TaskEntry& other) { return other.reads_log; };
  if (entry.reads_log && Where(reads_log).size() >= kMaxLogReads) {
    return absl::ResourceExhaustedError(
        absl::StrCat(kMaxLogReads, " logs are being read already, which is the limit"));
  }
  ZEROD_RETURN_IF_ERROR(CheckRoom());
  if (entry.worker.name().empty()) {
    const WorkerSession* worker = pool_.Choose(entry.needs, {});
    if (worker == nullptr) {
      const WorkerSession* any = pool_.Choose({}, {});
      return absl::FailedPreconditionError(absl::StrCat(
          "a worker has to do this, and ",
          any == nullptr
              ? "none is connected"
              : absl::StrCat("none can: ", any->id().name(), " ", entry.needs.Lack(any->info()))));
    }
    entry.worker = worker->id();
  }
  entry.work.set_id(NewId());
  Add(std::move(entry));
  pool_.Announce();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Relay>> TaskBroker::StartRelay(TaskEntry entry) {
  std::shared_ptr<Relay> relay = entry.relay = std::make_shared<Relay>();
  ZEROD_RETURN_IF_ERROR(Start(std::move(entry)));
  return relay;
}

absl::StatusOr<std::shared_ptr<Relay>> TaskBroker::ReadTensor(JobEntry& job,
                                                              std::string_view name) {
  ZEROD_RETURN_IF_ERROR(CheckRoom());
  const auto is_of_job = [&](const TaskEntry& other) { return other.job == &job; };
  if (std::ssize(Where(is_of_job)) >= kMaxTensorReads) {
    return absl::ResourceExhaustedError(absl::StrCat("the job is sending ", kMaxTensorReads,
                                                     " tensors already, which is the limit"));
  }
  auto relay = std::make_shared<Relay>();
  TaskEntry entry{.job = &job, .relay = relay};
  entry.work.set_id(NewId());
  ZEROD_RETURN_IF_ERROR(job.machine.RequestParameter(entry.work.id(), name));
  Add(std::move(entry));
  return relay;
}

void TaskBroker::CloseRelay(Relay& relay) {
  const absl::Status left = absl::CancelledError("the caller has left");
  if (tasks_.contains(relay.task_id())) {
    End(relay.task_id(), left);
    pool_.Announce();
  }
  relay.End(left);
}

absl::Status TaskBroker::PutChunk(const v1::RelayChunkRequest& chunk,
                                  Reply<v1::RelayChunkResponse> reply) {
  if (std::cmp_greater(chunk.data().size(), kMaxChunkBytes)) {
    return absl::InvalidArgumentError(absl::StrCat("the chunk has ", chunk.data().size(),
                                                   " bytes, and the limit is ", kMaxChunkBytes));
  }
  const auto found = tasks_.find(chunk.task_id());
  if (found == tasks_.end()) return absl::NotFoundError("the task was withdrawn");
  const TaskEntry& entry = found->second;
  if (entry.relay) return entry.relay->Put(chunk, std::move(reply));
  if (!entry.on_progress) return absl::InvalidArgumentError("that task sends no chunks");
  entry.on_progress(std::string_view(chunk.data()).substr(0, kMaxMessageBytes));
  reply(v1::RelayChunkResponse());
  return absl::OkStatus();
}

void TaskBroker::Add(TaskEntry entry) {
  const uint64_t id = entry.work.id();
  if (entry.relay) entry.relay->set_task_id(id);
  pool_.GiveTask(entry.worker, entry.work);
  tasks_[id] = std::move(entry);
}

TaskEntry TaskBroker::Withdraw(uint64_t id) {
  TaskEntry entry = std::move(tasks_.extract(id).mapped());
  pool_.WithdrawTask(entry.worker, id);
  return entry;
}

void TaskBroker::WithdrawTasksOf(const JobEntry& job) {
  for (const uint64_t id : Where([&](const TaskEntry& entry) { return entry.job == &job; })) {
    if (const TaskEntry entry = Withdraw(id); entry.relay) {
      entry.relay->End(absl::AbortedError("the job's generation ended before the tensor was sent"));
    }
  }
}

void TaskBroker::End(uint64_t id, const absl::Status& status, const v1::FinishTaskRequest* result) {
  if (!tasks_.contains(id)) return;
  TaskEntry entry = Withdraw(id);
  // A task with no needs was for that one worker.
  const bool can_move = (!entry.needs.reads.empty() || !entry.needs.writes.empty()) &&
                        !(entry.relay && entry.relay->started());
  if (!status.ok() && result != nullptr && result->declined() && can_move) {
    entry.refusals.Add(entry.worker, "declined", lease_);
    if (const WorkerSession* next = pool_.Choose(entry.needs, entry.refusals)) {
      entry.worker = next->id();
      // A new id, so that a repeat of the refusal is not taken for the next worker's.
      entry.work.set_id(NewId());
      Add(std::move(entry));
      return;
    }
  }
  if (entry.job != nullptr) entry.job->machine.WithdrawParameter(id);
  if (entry.relay) entry.relay->End(status);
  if (entry.on_end) entry.on_end(status, result);
}

void TaskBroker::Resume(const v1::WorkerId& worker) {
  for (const auto& [id, entry] : tasks_) {
    if (entry.worker.name() == worker.name()) pool_.GiveTask(entry.worker, entry.work);
  }
}

void TaskBroker::Tick(absl::Duration listened) {
  for (const uint64_t id : Where([&](TaskEntry& entry) {
         return entry.relay && entry.relay->Tick(listened) > lease_.reader_wait();
       })) {
    End(id, absl::DeadlineExceededError(absl::StrCat("the caller took nothing for ",
                                                     absl::FormatDuration(lease_.reader_wait()))));
  }
  // After a restart, a preparer has a lease to connect again.
  for (const uint64_t id : Where([&](TaskEntry& entry) {
         const bool has_no_caller = entry.work.has_prepare() || entry.work.has_sweep();
         if (has_no_caller && !pool_.Find(entry.worker).ok()) entry.absent += listened;
         return entry.absent > lease_.length;
       })) {
    End(id, absl::AbortedError(tasks_.at(id).worker.name() +
                               " did not come back after the coordinator's restart"));
  }
}

bool TaskBroker::IsInScope(uint64_t id, std::string_view scope) const {
  const auto found = tasks_.find(id);
  if (found == tasks_.end() || scope == TaskScope(id)) return true;
  const TaskEntry& task = found->second;
  return task.job != nullptr && !task.work.has_prepare() &&
         scope == RankScope(task.job->id(), task.job->machine.status().generation());
}

std::vector<std::string> TaskBroker::CheckpointsBeingExported() const {
  std::vector<std::string> paths;
  for (const auto& [id, entry] : tasks_) {
    const v1::Task& task = entry.work;
    if (task.has_export_checkpoint()) paths.push_back(task.export_checkpoint().checkpoint());
  }
  return paths;
}

}  // namespace zerod
