// The coordinator's parts, and the rules that span more than one of them.

#ifndef ZEROD_SERVER_CLUSTER_H_
#define ZEROD_SERVER_CLUSTER_H_

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "host/clock.h"
#include "server/commit_queue.h"
#include "server/jobs/job_table.h"
#include "server/jobs/limits.h"
#include "server/jobs/rendezvous.h"
#include "server/pool/lineup.h"
#include "server/pool/worker_pool.h"
#include "server/tasks/task_broker.h"
#include "server/users.h"

namespace zerod {

struct ClusterOptions {
  Lease lease;
  int max_queue = kDefaultMaxQueue;  // Of the jobs that have not ended.
  absl::Duration keep_ended = absl::InfiniteDuration();
};

// Not thread-safe: the Coordinator's lock guards it.
class Cluster {
 public:
  using Outcome = JobMachine::Outcome;

  Cluster(CommitQueue& commits, const ClusterOptions& options);
  // Takes up the stored jobs where they were.
  absl::Status Restore();

  Lease lease() const { return lease_; }
  const CommitQueue& history() const { return commits_; }
  JobTable& jobs() { return jobs_; }
  WorkerPool& pool() { return pool_; }
  TaskBroker& tasks() { return tasks_; }
  Rendezvous& rendezvous() { return rendezvous_; }
  Users& users() { return users_; }

  // Who makes the current call.
  const Principal& caller() const { return caller_; }
  void set_caller(Principal caller) { caller_ = std::move(caller); }
  // By its id, or by a name as the caller means it.
  absl::StatusOr<JobEntry*> FindJob(std::string_view job) { return jobs_.Find(job, caller_); }
  // For what `user` did that is in no job's timeline.
  void Log(std::string_view user, std::string_view action);

  absl::StatusOr<JobEntry*> Submit(const v1::SubmitJobRequest& request);
  // Commit(), for a change that `user` has asked for. One with no event gets one that says
  // `action`.
  void CommitFor(const std::string& user, JobEntry& entry, JobChange change,
                 std::string_view action = "");

  // Changes the job, and brings the other parts in line. Schedule() must follow, unless the job
  // is running afterwards.
  void Commit(JobEntry& entry, JobChange change, Instant now = SteadyNow());
  // Commit(), if there is a change, and then Schedule() if workers may have come free. A fault
  // counts against its worker too, or against that alone.
  void Apply(JobEntry& entry, Outcome outcome, Instant now = SteadyNow());
  // Starts what can start, and tells everybody what has changed for them.
  void Schedule();
  // The same, but in a large pool only at the next Tick(), since workers come and go in crowds.
  void ScheduleSoon();

  absl::StatusOr<std::shared_ptr<WorkerSession>> AddWorker(
      const v1::RegisterWorkerRequest& request);
  // `session` may be gone after these two.
  void RetireWorker(WorkerSession& session);
  // `how` continues a sentence that begins with the worker's name. Schedule() must follow.
  void LoseWorker(WorkerSession& session, absl::StatusCode code, std::string_view how);

  // Checks every lease and every wait.
  void Tick();

 private:
  void Announce();
  JobChange Judge(const JobEntry& entry, JobChange change);
  void LoseReplicas(const v1::WorkerId& worker, std::string_view how);
  // Returns whether a preparation has begun.
  bool Prepare(JobEntry& entry);
  void AddPrepareTask(JobEntry& entry);
  JobChange EndPreparing(JobEntry& entry, const absl::Status& status,
                         const v1::FinishTaskRequest* result);
  // Another worker begins again, and it does not count as an attempt.
  void WithdrawPreparation(JobEntry& entry);
  // Has a worker remove what the ranks of a job that has ended left half written.
  void Sweep(const v1::Job& job);

  CommitQueue& commits_;
  const Lease lease_;
  const absl::Duration keep_ended_;
  Principal caller_;
  Users users_;
  JobTable jobs_;
  WorkerPool pool_;
  Lineup lineup_{pool_};
  std::vector<std::shared_ptr<JobEntry>> changed_;  // Their watchers wait for Schedule().
  TaskBroker tasks_;
  Rendezvous rendezvous_;
  // No job wants a worker, and nothing has changed since Schedule() saw that.
  bool settled_ = false;
  Instant last_tick_ = SteadyNow();
};

}  // namespace zerod

#endif  // ZEROD_SERVER_CLUSTER_H_
