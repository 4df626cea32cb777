// The calls that reach files and tensors. The coordinator has none of them: each becomes a task.

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "rpc/job_status.h"
#include "server/handlers.h"
#include "server/jobs/input_check.h"
#include "server/jobs/limits.h"
#include "storage/checkpoint/layout.h"

namespace zerod::handlers {
namespace {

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
    tags.push_back(TagOf(checkpoint));
    if (HasTag(checkpoint.path(), tag)) return checkpoint;
  }
  return absl::NotFoundError(absl::StrCat("job ", job.id(), " has no checkpoint '", tag,
                                          "': it has ", absl::StrJoin(tags, ", ")));
}

// Until a job is prepared, what its out_dir holds is somebody else's.
absl::StatusOr<const v1::Job*> FindJobWithFiles(Cluster& cluster, const std::string& id,
                                                absl::StatusCode otherwise) {
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* const entry, cluster.FindJob(id));
  if (entry->machine.prepared()) return &entry->machine.job();
  return absl::Status(
      otherwise, absl::StrCat("job ", id, " has no files: it ",
                              entry->machine.ended() ? "ended before it began" : "has not begun"));
}

TaskEntry ReadTask(const v1::Job& job, const std::string& path, int64_t offset) {
  TaskEntry task{.needs = {.reads = {OutDirOf(job)}}};
  v1::ReadTask& read = *task.work.mutable_read();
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

template <typename Response>
absl::StatusOr<Stream<Response>> AsStream(Cluster& cluster,
                                          const absl::StatusOr<std::shared_ptr<Relay>>& started) {
  ZEROD_RETURN_IF_ERROR(started.status());
  const auto next = [relay = *started](Reply<Response> reply) {
    relay->Take(AsChunks(std::move(reply)));
  };
  const auto close = [&cluster, relay = *started] { cluster.tasks().CloseRelay(*relay); };
  return Stream<Response>{next, close};
}

}  // namespace

absl::Status DeleteJob(Cluster& cluster, const v1::DeleteJobRequest& request,
                       Reply<v1::DeleteJobResponse> reply) {
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* const entry, cluster.FindJob(request.job_id()));
  const v1::Job& job = entry->machine.job();
  if (!entry->machine.ended())
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job.id(), " has not ended: cancel it first"));
  const bool has_files = request.files() && entry->machine.prepared();
  TaskEntry task{.needs = {.writes = {OutDirOf(job)}}};
  // The files go first. A crash in between leaves the record, to be deleted without them.
  task.on_end = [&cluster, entry = cluster.jobs().Share(*entry), has_files,
                 user = cluster.caller().name,
                 reply = std::move(reply)](const absl::Status& status, const auto*) {
    if (!status.ok()) return reply(status);
    cluster.jobs().Delete(*entry);
    cluster.Log(user, absl::StrCat("deleted job ", entry->id(), has_files ? " and its files" : ""));
    reply(v1::DeleteJobResponse());
  };
  if (!has_files) {
    task.on_end(absl::OkStatus(), nullptr);
    return absl::OkStatus();
  }
  const Folders& folders = cluster.jobs().folders();
  ZEROD_RETURN_IF_ERROR(folders.CheckNobodyWrites(OutDirOf(job), job.id()));
  ZEROD_RETURN_IF_ERROR(folders.CheckNobodyReads(OutDirOf(job)));
  ZEROD_RETURN_IF_ERROR(folders.CheckIsLatest(job));
  *task.work.mutable_folder() = FolderOf(job);
  task.work.mutable_purge()->set_script(entry->machine.is_script());
  return cluster.tasks().Start(std::move(task));
}

absl::Status DeleteCheckpoint(Cluster& cluster, const v1::DeleteCheckpointRequest& request,
                              Reply<v1::DeleteCheckpointResponse> reply) {
  if (request.tag().empty()) return absl::InvalidArgumentError("tag is empty");
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.FindJob(request.job_id()));
  const v1::Job& job = entry->machine.job();
  ZEROD_ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, FindCheckpoint(job, request.tag()));
  const std::string& path = checkpoint.path();
  for (const JobEntry* other : cluster.jobs().active()) {
    if (!other->machine.DependsOn(path)) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("job ", other->id(), " has not ended, and needs ", path, " to go on from"));
  }
  if (!IsWithin(path, OutDirOf(job))) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job.id(), " only started from ", path, ", which is not its own"));
  }
  ZEROD_RETURN_IF_ERROR(cluster.jobs().folders().CheckNobodyWrites(OutDirOf(job), entry->id()));

  TaskEntry task{.needs = {.writes = {path}}};
  *task.work.mutable_folder() = FolderOf(job);
  task.work.mutable_delete_checkpoint()->set_checkpoint(path);
  // The folder goes first. A crash in between leaves a record, which a repeat removes.
  task.on_end = [&cluster, entry = cluster.jobs().Share(*entry), path, user = cluster.caller().name,
                 reply = std::move(reply)](const absl::Status& status, const auto*) {
    if (!status.ok()) {
      reply(status);
      return;
    }
    if (JobMachine::Outcome change = entry->machine.CheckpointDeleted(path)) {
      cluster.CommitFor(user, *entry, *std::move(change));
    }
    reply(v1::DeleteCheckpointResponse());
  };
  return cluster.tasks().Start(std::move(task));
}

absl::Status ExportCheckpoint(Cluster& cluster, const v1::ExportCheckpointRequest& request,
                              Reply<v1::ExportCheckpointResponse> reply) {
  if (!request.out_dir().empty()) {
    ZEROD_RETURN_IF_ERROR(CheckAbsolutePath("out_dir", request.out_dir()));
  }
  if (!v1::Precision_IsValid(request.precision())) {
    return absl::InvalidArgumentError("precision has an unknown value");
  }
  ZEROD_ASSIGN_OR_RETURN(const JobEntry* const entry, cluster.FindJob(request.job_id()));
  const v1::Job& job = entry->machine.job();
  ZEROD_ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, FindCheckpoint(job, request.tag()));
  v1::ExportCheckpointResponse response;
  response.set_tag(TagOf(checkpoint));
  response.set_out_dir(request.out_dir().empty()
                           ? absl::StrCat(OutDirOf(job), "/exports/", response.tag())
                           : request.out_dir());
  const Folders& folders = cluster.jobs().folders();
  if (!request.out_dir().empty()) {
    ZEROD_RETURN_IF_ERROR(
        folders.CheckMayUse(request.out_dir(), /*writes=*/true, cluster.caller()));
    ZEROD_RETURN_IF_ERROR(folders.CheckNobodyWrites(request.out_dir(), entry->id()));
  }
  ZEROD_RETURN_IF_ERROR(folders.CheckNobodyReads(response.out_dir()));

  TaskEntry task{.needs = {.reads = {checkpoint.path()}, .writes = {response.out_dir()}}};
  *task.work.mutable_folder() = FolderOf(job);
  v1::ExportTask& what = *task.work.mutable_export_checkpoint();
  what.set_checkpoint(checkpoint.path());
  what.set_out_dir(response.out_dir());
  what.set_precision(request.precision() == v1::PRECISION_UNSPECIFIED
                         ? job.spec().export_precision()
                         : request.precision());
  task.on_end = [&cluster, entry = cluster.jobs().Share(*entry), user = cluster.caller().name,
                 response, reply = std::move(reply)](const absl::Status& status, const auto*) {
    if (!status.ok()) return reply(status);
    cluster.CommitFor(user, *entry, {entry->machine.status()},
                      absl::StrCat("Exported ", response.tag(), " to ", response.out_dir()));
    reply(response);
  };
  return cluster.tasks().Start(std::move(task));
}

absl::Status ListFiles(Cluster& cluster, const v1::ListFilesRequest& request,
                       Reply<v1::ListFilesResponse> reply) {
  ZEROD_RETURN_IF_ERROR(CheckResultPath(request.path()));
  ZEROD_ASSIGN_OR_RETURN(
      const v1::Job* const job,
      FindJobWithFiles(cluster, request.job_id(), absl::StatusCode::kFailedPrecondition));
  const std::string& out_dir = OutDirOf(*job);
  TaskEntry task{.needs = {.reads = {out_dir}}};
  *task.work.mutable_folder() = FolderOf(*job);
  task.work.mutable_list()->set_dir(out_dir);
  task.work.mutable_list()->set_path(request.path());
  task.on_end = [reply = std::move(reply)](const absl::Status& status,
                                           const v1::FinishTaskRequest* result) {
    if (!status.ok()) {
      reply(status);
      return;
    }
    v1::ListFilesResponse response;
    for (const v1::FileInfo& file : result->files()) {
      if (CheckResultPath(file.path()).ok()) *response.add_files() = file;
    }
    reply(std::move(response));
  };
  return cluster.tasks().Start(std::move(task));
}

absl::StatusOr<Stream<v1::ReadLogResponse>> ReadLog(Cluster& cluster,
                                                    const v1::ReadLogRequest& request) {
  if (request.job_id().empty() == request.worker().empty() || request.rank() < 0) {
    return absl::InvalidArgumentError("give either a worker, or a job and a rank of 0 or more");
  }
  TaskEntry task;
  if (request.worker().empty()) {
    // A later job appends to the logs, so this one's stay readable.
    ZEROD_ASSIGN_OR_RETURN(const v1::Job* const job, FindJobWithFiles(cluster, request.job_id(),
                                                                      absl::StatusCode::kNotFound));
    task = ReadTask(*job, JobMachine::LogFile(request.rank()), request.offset());
    // An object store gets a rank's log only when the rank ends.
    const v1::JobStatus& status = job->status();
    if (IsUrl(OutDirOf(*job)) && request.rank() < status.members_size() &&
        cluster.pool().Find(status.members(request.rank())).ok()) {
      task.worker = status.members(request.rank());
      task.work.mutable_read()->set_from_cache(true);
    }
  } else {
    ZEROD_ASSIGN_OR_RETURN(const WorkerSession* const session,
                           cluster.pool().Find(request.worker()));
    task.worker = session->id();
    task.work.mutable_read()->set_offset(request.offset());
  }
  task.reads_log = true;
  return AsStream<v1::ReadLogResponse>(cluster, cluster.tasks().StartRelay(std::move(task)));
}

absl::StatusOr<Stream<v1::ReadFileResponse>> ReadFile(Cluster& cluster,
                                                      const v1::ReadFileRequest& request) {
  ZEROD_RETURN_IF_ERROR(CheckResultPath(request.path()));
  if (request.path().empty()) return absl::InvalidArgumentError("path is empty");
  if (request.offset() < 0) return absl::InvalidArgumentError("offset is negative");
  ZEROD_ASSIGN_OR_RETURN(
      const v1::Job* const job,
      FindJobWithFiles(cluster, request.job_id(), absl::StatusCode::kFailedPrecondition));
  TaskEntry task = ReadTask(*job, request.path(), request.offset());
  *task.work.mutable_folder() = FolderOf(*job);
  return AsStream<v1::ReadFileResponse>(cluster, cluster.tasks().StartRelay(std::move(task)));
}

absl::StatusOr<Stream<v1::GetParameterResponse>> GetParameter(
    Cluster& cluster, const v1::GetParameterRequest& request) {
  if (request.name().empty() || request.name().size() > kMaxPathBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tensor's name must have 1 to ", kMaxPathBytes, " bytes"));
  }
  ZEROD_ASSIGN_OR_RETURN(JobEntry* const entry, cluster.FindJob(request.job_id()));
  return AsStream<v1::GetParameterResponse>(cluster,
                                            cluster.tasks().ReadTensor(*entry, request.name()));
}

}  // namespace zerod::handlers
