// Joins the jobs' state machines, the store and the pool of workers. It knows no transport.

#ifndef ZEROD_SERVER_COORDINATOR_H_
#define ZEROD_SERVER_COORDINATOR_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "host/clock.h"
#include "rpc/lease.h"
#include "server/coordinator_state.h"
#include "server/jobs/limits.h"
#include "server/reply.h"
#include "storage/job_store/job_store.h"
#include "zerod/v1/control.pb.h"
#include "zerod/v1/worker.pb.h"

// A call that is answered at once.
#define ZEROD_CALL(Name) absl::StatusOr<v1::Name##Response> Name(const v1::Name##Request& request)
// A call that may wait. After an error, `reply` is not called.
#define ZEROD_WAITING_CALL(Name) \
  absl::Status Name(const v1::Name##Request& request, Reply<v1::Name##Response> reply)
#define ZEROD_LOCKED ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_)

namespace zerod {

// The protos describe each call. Thread-safe.
class Coordinator {
 public:
  // `max_queue` limits the jobs that have not ended.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Create(std::unique_ptr<JobStore> store,
                                                             Lease lease,
                                                             int max_queue = kDefaultMaxQueue);

  ZEROD_CALL(SubmitJob);
  ZEROD_CALL(GetJob);
  ZEROD_CALL(ListJobs);
  ZEROD_CALL(SaveJob);
  ZEROD_CALL(ResizeJob);
  ZEROD_CALL(PauseJob);
  ZEROD_CALL(ResumeJob);
  ZEROD_CALL(CancelJob);
  ZEROD_CALL(SetLearningRate);
  ZEROD_CALL(ListCheckpoints);
  ZEROD_CALL(ListWorkers);
  ZEROD_CALL(DrainWorker);
  ZEROD_WAITING_CALL(DeleteCheckpoint);
  ZEROD_WAITING_CALL(ExportCheckpoint);
  ZEROD_WAITING_CALL(ListFiles);

  ZEROD_CALL(RetireWorker);
  ZEROD_CALL(Heartbeat);
  ZEROD_CALL(ReportRankExit);
  ZEROD_CALL(JoinGeneration);
  ZEROD_CALL(StoreSet);
  ZEROD_CALL(ReportEvaluation);
  ZEROD_CALL(CommitCheckpoint);
  ZEROD_CALL(ReportSaveFailure);
  ZEROD_CALL(FailRank);
  ZEROD_CALL(FinishTask);
  ZEROD_WAITING_CALL(StoreGet);
  ZEROD_WAITING_CALL(ReportStep);
  ZEROD_WAITING_CALL(LeaveGeneration);
  ZEROD_WAITING_CALL(FinishRank);
  ZEROD_WAITING_CALL(RelayChunk);

  // Streams: Open() once, Next() for each message, one at a time, and Close() any number of times.
  // An OK end shows as the error EndOfStream().
  absl::StatusOr<std::shared_ptr<Watch>> Open(const v1::WatchJobRequest& request);
  void Next(const std::shared_ptr<Watch>& watch, Reply<v1::WatchJobResponse> reply);
  void Close(Watch& watch);
  absl::StatusOr<std::shared_ptr<WorkerSession>> Open(const v1::RegisterWorkerRequest& request);
  void Next(const std::shared_ptr<WorkerSession>& session, Reply<v1::RegisterWorkerResponse> reply);
  void Close(WorkerSession& session);
  absl::StatusOr<std::shared_ptr<Relay>> Open(const v1::ReadLogRequest& request);
  absl::StatusOr<std::shared_ptr<Relay>> Open(const v1::ReadFileRequest& request);
  absl::StatusOr<std::shared_ptr<Relay>> Open(const v1::GetParameterRequest& request);
  void Next(const std::shared_ptr<Relay>& relay, Reply<v1::ReadLogResponse> reply);
  void Next(const std::shared_ptr<Relay>& relay, Reply<v1::ReadFileResponse> reply);
  void Next(const std::shared_ptr<Relay>& relay, Reply<v1::GetParameterResponse> reply);
  void Close(Relay& relay);

  // For steps and events, from any thread.
  const JobStore& store() const { return *store_; }

  // Checks the leases. Call it every Lease::interval().
  void Tick();

 private:
  using Outcome = JobMachine::Outcome;
  struct Seat {
    JobEntry* entry = nullptr;
    int rank = 0;
  };
  // Puts worker-2 before worker-10, so that a worker's number is its rank.
  struct NameOrder {
    bool operator()(const std::string& a, const std::string& b) const {
      return a.size() != b.size() ? a.size() < b.size() : a < b;
    }
  };

  Coordinator(std::unique_ptr<JobStore> store, Lease lease, int max_queue);
  static double WallTime();
  static void DieUnlessStored(const absl::Status& status);
  // A worker's or a rank's error, within bounds.
  static absl::Status ReportedError(int code, std::string_view message);

  // Jobs, in coordinator.cc.
  absl::Status Restore(v1::Job job) ZEROD_LOCKED;
  JobEntry& Add(JobMachine machine) ZEROD_LOCKED;
  absl::StatusOr<JobEntry*> Find(const std::string& job_id) ZEROD_LOCKED;
  // Unless a job that has not ended, other than `own`, writes there.
  absl::Status CheckOutDirIsFree(const std::string& out_dir,
                                 const JobEntry* own) const ZEROD_LOCKED;
  absl::Status CheckOutputsAreFree(const v1::JobSpec& spec, const JobEntry* own) const ZEROD_LOCKED;
  template <typename Response>
  absl::StatusOr<Response> Wish(
      const std::string& job_id,
      const std::function<absl::StatusOr<Outcome>(const JobMachine&)>& wish);
  // Commit(), and then Schedule() if workers may have come free.
  void Apply(JobEntry& entry, Outcome outcome, Instant now = SteadyNow()) ZEROD_LOCKED;
  void Commit(JobEntry& entry, JobChange change, Instant now = SteadyNow()) ZEROD_LOCKED;
  void ReadLastStep(JobEntry& entry) const;

  // What people see, in coordinator_status.cc.
  v1::Job Describe(const JobEntry& entry) const ZEROD_LOCKED;
  v1::JobStatus StatusOf(const JobEntry& entry) const ZEROD_LOCKED;
  std::optional<absl::StatusOr<v1::WatchJobResponse>> News(const JobEntry& entry,
                                                           Watch& watch) const ZEROD_LOCKED;

  // Ranks, in coordinator_ranks.cc.
  absl::StatusOr<v1::StepRecord> StoredStep(const JobEntry& entry, const v1::RankId& id,
                                            int64_t step) const ZEROD_LOCKED;

  // Workers, in coordinator_pool.cc.
  WorkerSession* FindSession(const v1::WorkerId& worker) const ZEROD_LOCKED;
  absl::StatusOr<WorkerSession*> FindSession(const std::string& name) const ZEROD_LOCKED;
  const Seat* SeatOf(const WorkerSession& session) const ZEROD_LOCKED;
  void SeatMembers(JobEntry& entry) ZEROD_LOCKED;
  void Retire(WorkerSession& session) ZEROD_LOCKED;
  void TellWorkers() ZEROD_LOCKED;
  void Tell(WorkerSession& session) ZEROD_LOCKED;
  void EndSession(WorkerSession& session, absl::Status end) ZEROD_LOCKED;
  // The caller then calls Schedule().
  void Remove(WorkerSession& session, absl::StatusCode code, std::string_view how) ZEROD_LOCKED;

  // The queue, in coordinator_queue.cc.
  // Starts what can start, and tells everybody what has changed for them.
  void Schedule() ZEROD_LOCKED;
  // Returns whether a job started, which changes the others' shares.
  bool ShareOutWorkers() ZEROD_LOCKED;
  void Prepare(JobEntry& entry) ZEROD_LOCKED;
  void NoteRefusal(JobEntry& entry, const v1::WorkerId& worker, std::string_view why) const;
  void AddPrepareTask(JobEntry& entry) ZEROD_LOCKED;
  void EndPreparing(const TaskEntry& task, const absl::Status& status,
                    const v1::FinishTaskRequest* result) ZEROD_LOCKED;

  // Tasks, in coordinator_tasks.cc.
  uint64_t NewTaskId() ZEROD_LOCKED;
  absl::Status CheckRoomForTask() const ZEROD_LOCKED;
  // The least busy one that can do it. Null if there is none.
  WorkerSession* ChooseWorker(const Needs& needs, const Refusals& refusals,
                              bool to_prepare) const ZEROD_LOCKED;
  // Gives it to its `worker` or, if it has none, to one that meets its needs.
  absl::Status StartTask(TaskEntry task) ZEROD_LOCKED;
  void ListTask(TaskEntry task) ZEROD_LOCKED;
  TaskEntry UnlistTask(uint64_t id) ZEROD_LOCKED;
  // `result` is the worker's word, if there is one. The caller then calls Schedule().
  void EndTask(uint64_t id, const absl::Status& status,
               const v1::FinishTaskRequest* result = nullptr) ZEROD_LOCKED;
  std::vector<uint64_t> TasksWhere(const std::function<bool(TaskEntry&)>& test) ZEROD_LOCKED;
  void DropTasksOfPastGeneration(JobEntry& entry) ZEROD_LOCKED;
  void TickTasks(absl::Duration listened) ZEROD_LOCKED;

  // Files and tensors, in coordinator_files.cc.
  // Unless a job that has not ended reads its model or its data from in there.
  absl::Status CheckNobodyReads(const std::string& folder) const ZEROD_LOCKED;
  absl::StatusOr<std::shared_ptr<Relay>> StartRelay(TaskEntry task) ZEROD_LOCKED;

  const Lease lease_;
  const int max_queue_;
  const std::unique_ptr<JobStore> store_;  // Written only under the lock.
  absl::Mutex mutex_;
  // In order of submission: all jobs, and those that have not ended.
  std::vector<std::unique_ptr<JobEntry>> jobs_ ABSL_GUARDED_BY(mutex_);
  std::vector<JobEntry*> active_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, JobEntry*> jobs_by_id_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, JobEntry*> jobs_by_request_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<WorkerSession>, NameOrder> sessions_
      ABSL_GUARDED_BY(mutex_);
  // The members of the running jobs, by name.
  std::map<std::string, Seat> seats_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> free_workers_ ABSL_GUARDED_BY(mutex_);  // As of the last Schedule().
  std::map<uint64_t, TaskEntry> tasks_ ABSL_GUARDED_BY(mutex_);
  // A task's id is random, so that a worker cannot take one from before a restart for a new one.
  std::random_device entropy_ ABSL_GUARDED_BY(mutex_);
  Instant last_tick_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod

#undef ZEROD_CALL
#undef ZEROD_WAITING_CALL
#undef ZEROD_LOCKED

#endif  // ZEROD_SERVER_COORDINATOR_H_
