// The calls that reach files and tensors. The coordinator has none of them: each becomes a task.

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "server/coordinator.h"
#include "server/jobs/input_check.h"

namespace zerod {
namespace {

using TaskResult = absl::StatusOr<v1::FinishTaskRequest>;

std::string TagOf(const v1::Checkpoint& checkpoint) {
  return std::filesystem::path(checkpoint.path()).filename();
}

// An empty `tag` is the newest.
absl::StatusOr<v1::Checkpoint> FindCheckpoint(const v1::Job& job, const std::string& tag) {
  const auto& kept = job.checkpoints().kept();
  if (kept.empty())
    return absl::NotFoundError(absl::StrCat("job ", job.id(), " has no checkpoint"));
  if (tag.empty()) return *kept.rbegin();
  std::vector<std::string> tags;
  for (const v1::Checkpoint& checkpoint : kept) {
    if (tags.emplace_back(TagOf(checkpoint)) == tag) return checkpoint;
  }
  return absl::NotFoundError(absl::StrCat("job ", job.id(), " has no checkpoint '", tag,
                                          "': it has ", absl::StrJoin(tags, ", ")));
}

TaskEntry ReadTask(const v1::Job& job, const std::string& path, int64_t offset) {
  TaskEntry task{.needs = {.reads = {OutDirOf(job)}}};
  v1::ReadTask& read = *task.order.mutable_read();
  read.set_dir(OutDirOf(job));
  read.set_path(path);
  read.set_offset(offset);
  return task;
}

template <typename Response>
Reply<Relay::Chunk> AsChunks(Reply<Response> reply) {
  return [reply = std::move(reply)](absl::StatusOr<Relay::Chunk> chunk) {
    if (!chunk.ok()) {
      reply(chunk.status());
      return;
    }
    Response response;
    response.set_data(std::move(*chunk->mutable_data()));
    if constexpr (requires { response.offset(); }) {
      response.set_offset(chunk->offset());
    } else if (chunk->has_tensor()) {
      *response.mutable_tensor() = chunk->tensor();
    }
    reply(std::move(response));
  };
}

}  // namespace

absl::Status Coordinator::DeleteCheckpoint(const v1::DeleteCheckpointRequest& request,
                                           Reply<v1::DeleteCheckpointResponse> reply) {
  if (request.tag().empty()) return absl::InvalidArgumentError("tag is empty");
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.job_id()));
  const v1::Job& job = entry->machine.job();
  ZEROD_ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, FindCheckpoint(job, request.tag()));
  const std::string& path = checkpoint.path();
  for (const JobEntry* other : active_) {
    if (!other->machine.DependsOn(path)) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "job ", other->machine.job().id(), " has not ended, and needs ", path, " to go on from"));
  }
  if (!IsWithin(path, OutDirOf(job))) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job.id(), " only started from ", path, ", which is not its own"));
  }
  ZEROD_RETURN_IF_ERROR(CheckOutDirIsFree(OutDirOf(job), entry));

  TaskEntry task{.needs = {.writes = {path}}};
  task.order.mutable_delete_checkpoint()->set_checkpoint(path);
  // The folder goes first. A crash in between leaves a record, which a repeat removes.
  task.on_end = [this, entry, path, reply = std::move(reply)](const TaskResult& result) {
    mutex_.AssertHeld();
    if (!result.ok()) {
      reply(result.status());
      return;
    }
    if (Outcome change = entry->machine.CheckpointDeleted(path)) Commit(*entry, *std::move(change));
    reply(v1::DeleteCheckpointResponse());
  };
  return StartTask(std::move(task));
}

absl::Status Coordinator::CheckNobodyReads(const std::string& folder) const {
  for (const JobEntry* entry : active_) {
    const v1::Job& job = entry->machine.job();
    std::vector<std::string> inputs = Needs::Of(job).reads;
    inputs.insert(inputs.end(), {job.spec().model_dir(), job.request().model()});
    for (const std::string& input : inputs) {
      if (!IsWithin(input, folder)) continue;
      return absl::FailedPreconditionError(absl::StrCat("job ", job.id(),
                                                        " has not ended and reads ", input,
                                                        ", so no export can replace ", folder));
    }
  }
  return absl::OkStatus();
}

absl::Status Coordinator::ExportCheckpoint(const v1::ExportCheckpointRequest& request,
                                           Reply<v1::ExportCheckpointResponse> reply) {
  if (!request.out_dir().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckAbsolutePath("out_dir", request.out_dir()));
  }
  if (!v1::Precision_IsValid(request.precision())) {
    return absl::InvalidArgumentError("precision has an unknown value");
  }
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* const entry, Find(request.job_id()));
  const v1::Job& job = entry->machine.job();
  ZEROD_ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, FindCheckpoint(job, request.tag()));
  v1::ExportCheckpointResponse response;
  response.set_tag(TagOf(checkpoint));
  response.set_out_dir(request.out_dir().empty()
                           ? absl::StrCat(OutDirOf(job), "/exports/", response.tag())
                           : request.out_dir());
  if (!request.out_dir().empty())
    ZEROD_RETURN_IF_ERROR(CheckOutDirIsFree(request.out_dir(), entry));
  ZEROD_RETURN_IF_ERROR(CheckNobodyReads(response.out_dir()));

  TaskEntry task{.needs = {.reads = {checkpoint.path()}, .writes = {response.out_dir()}}};
  v1::ExportTask& work = *task.order.mutable_export_checkpoint();
  work.set_checkpoint(checkpoint.path());
  work.set_out_dir(response.out_dir());
  work.set_precision(request.precision() == v1::PRECISION_UNSPECIFIED
                         ? job.spec().export_precision()
                         : request.precision());
  task.on_end = [response, reply = std::move(reply)](const TaskResult& result) {
    reply(result.ok() ? absl::StatusOr<v1::ExportCheckpointResponse>(response) : result.status());
  };
  return StartTask(std::move(task));
}

absl::Status Coordinator::ListFiles(const v1::ListFilesRequest& request,
                                    Reply<v1::ListFilesResponse> reply) {
  ZEROD_RETURN_IF_ERROR(CheckResultPath(request.path()));
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* const entry, Find(request.job_id()));
  const std::string& out_dir = OutDirOf(entry->machine.job());
  TaskEntry task{.needs = {.reads = {out_dir}}};
  task.order.mutable_list()->set_dir(out_dir);
  task.order.mutable_list()->set_path(request.path());
  task.on_end = [reply = std::move(reply)](const TaskResult& result) {
    if (!result.ok()) {
      reply(result.status());
      return;
    }
    v1::ListFilesResponse response;
    for (const v1::FileInfo& file : result->files()) {
      if (CheckResultPath(file.path()).ok()) *response.add_files() = file;
    }
    reply(std::move(response));
  };
  return StartTask(std::move(task));
}

absl::StatusOr<std::shared_ptr<Relay>> Coordinator::StartRelay(TaskEntry task) {
  task.order.set_id(NewTaskId());
  std::shared_ptr<Relay> relay = task.relay = std::make_shared<Relay>(task.order.id());
  ZEROD_RETURN_IF_ERROR(StartTask(std::move(task)));
  return relay;
}

absl::StatusOr<std::shared_ptr<Relay>> Coordinator::Open(const v1::ReadLogRequest& request) {
  if (request.job_id().empty() == request.worker().empty() || request.rank() < 0) {
    return absl::InvalidArgumentError("give either a worker, or a job and a rank of 0 or more");
  }
  const absl::MutexLock lock(mutex_);
  if (TasksWhere([](const TaskEntry& task) { return task.reads_log; }).size() >= kMaxLogReads) {
    return absl::ResourceExhaustedError(
        absl::StrCat(kMaxLogReads, " logs are being read already, which is the limit"));
  }
  TaskEntry task;
  if (request.worker().empty()) {
    ZEROD_ASSIGN_OR_RETURN(const JobEntry* const entry, Find(request.job_id()));
    task = ReadTask(entry->machine.job(), JobMachine::LogFile(request.rank()), request.offset());
  } else {
    ZEROD_ASSIGN_OR_RETURN(const WorkerSession* const session, FindSession(request.worker()));
    task.worker = session->worker;
    task.order.mutable_read()->set_offset(request.offset());
  }
  task.reads_log = true;
  return StartRelay(std::move(task));
}

absl::StatusOr<std::shared_ptr<Relay>> Coordinator::Open(const v1::ReadFileRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckResultPath(request.path()));
  if (request.path().empty()) return absl::InvalidArgumentError("path is empty");
  if (request.offset() < 0) return absl::InvalidArgumentError("offset is negative");
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* const entry, Find(request.job_id()));
  return StartRelay(ReadTask(entry->machine.job(), request.path(), request.offset()));
}

absl::StatusOr<std::shared_ptr<Relay>> Coordinator::Open(const v1::GetParameterRequest& request) {
  if (request.name().empty() || request.name().size() > kMaxPathBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tensor's name must have 1 to ", kMaxPathBytes, " bytes"));
  }
  const absl::MutexLock lock(mutex_);
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, Find(request.job_id()));
  ZEROD_RETURN_IF_ERROR(CheckRoomForTask());
  if (std::ssize(TasksWhere([&](const TaskEntry& task) { return task.job == entry; })) >=
      kMaxTensorReads) {
    return absl::ResourceExhaustedError(absl::StrCat("the job is sending ", kMaxTensorReads,
                                                     " tensors already, which is the limit"));
  }
  auto relay = std::make_shared<Relay>(NewTaskId());
  ZEROD_RETURN_IF_ERROR(entry->machine.RequestParameter(relay->task_id(), request.name()));
  TaskEntry task{.job = entry, .relay = relay};
  task.order.set_id(relay->task_id());
  ListTask(std::move(task));
  return relay;
}

void Coordinator::Next(const std::shared_ptr<Relay>& relay, Reply<v1::ReadLogResponse> reply) {
  const absl::MutexLock lock(mutex_);
  relay->Take(AsChunks(std::move(reply)));
}

void Coordinator::Next(const std::shared_ptr<Relay>& relay, Reply<v1::ReadFileResponse> reply) {
  const absl::MutexLock lock(mutex_);
  relay->Take(AsChunks(std::move(reply)));
}

void Coordinator::Next(const std::shared_ptr<Relay>& relay, Reply<v1::GetParameterResponse> reply) {
  const absl::MutexLock lock(mutex_);
  relay->Take(AsChunks(std::move(reply)));
}

}  // namespace zerod
