// Every job that was ever submitted, and the one way in which a job changes.

#ifndef ZEROD_SERVER_JOBS_JOB_TABLE_H_
#define ZEROD_SERVER_JOBS_JOB_TABLE_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "server/commit_queue.h"
#include "server/jobs/job_machine.h"
#include "server/jobs/refusals.h"
#include "zerod/v1/control.pb.h"

namespace zerod {

// Calls that wait. Each entry tries to answer its call, and returns whether it did.
class Waiters {
 public:
  void Add(std::function<bool()> waiter) {
    if (!waiter()) waiters_.push_back(std::move(waiter));
  }
  void Wake() {
    std::erase_if(waiters_, [](const std::function<bool()>& waiter) { return waiter(); });
  }

 private:
  std::vector<std::function<bool()>> waiters_;
};

// A job, and what is known of it only in memory. It keeps its address.
struct JobEntry {
  const std::string& id() const { return machine.job().id(); }

  JobMachine machine;
  v1::StepRecord last_step;  // Spares the ranks and the watchers a read each. Empty if it has none.
  Waiters ranks;
  Waiters watchers;
  Refusals refusals;
  std::set<std::string>
      hosts_without_files;    // That have declined it for that, since its last step.
  double last_loss_time = 0;  // Of a worker whose loss counted against the job.
  std::string waits_for;
  std::string preparer_says;
};

class JobTable {
 public:
  // `max_queue` limits the jobs that have not ended.
  JobTable(CommitQueue& commits, Lease lease, int max_queue)
      : commits_(commits), lease_(lease), max_queue_(max_queue) {}

  // Takes a job from the store, in order of submission.
  absl::Status Restore(v1::Job job);
  // A repeat returns the same job.
  absl::StatusOr<JobEntry*> Submit(const v1::SubmitJobRequest& request);
  // Applies the change, and queues it for the store.
  void Commit(JobEntry& entry, JobChange change, Instant now);

  absl::StatusOr<JobEntry*> Find(const std::string& job_id) const;
  // In order of submission: all jobs, and those that have not ended.
  const std::deque<JobEntry>& all() const { return jobs_; }
  const std::vector<JobEntry*>& active() const { return active_; }

  // The record of a step that the rank's generation has decided.
  absl::StatusOr<v1::StepRecord> DecidedStep(const JobEntry& entry, const v1::RankId& id,
                                             int64_t step) const;

  // These fail if a job that has not ended, other than `own`, writes there.
  absl::Status CheckNobodyWrites(const std::string& path, const JobEntry* own) const;
  absl::Status CheckOutputsAreFree(const v1::JobSpec& spec, const JobEntry* own) const;
  // Fails if a job that has not ended reads its model or its data from in there.
  absl::Status CheckNobodyReads(const std::string& folder) const;

 private:
  JobEntry& Add(JobMachine machine);
  void ReadLastStep(JobEntry& entry) const;

  CommitQueue& commits_;
  const Lease lease_;
  const int max_queue_;
  std::deque<JobEntry> jobs_;
  std::vector<JobEntry*> active_;
  std::map<std::string, JobEntry*> by_id_;
  std::map<std::string, JobEntry*> by_request_id_;
};

// The value of a record's `time`.
inline double WallTime() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_JOB_TABLE_H_
