// The jobs, and the one way in which a job changes. One that has ended is in memory only while it
// is in use.

#ifndef ZEROD_SERVER_JOBS_JOB_TABLE_H_
#define ZEROD_SERVER_JOBS_JOB_TABLE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <ranges>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "rpc/access.h"
#include "server/commit_queue.h"
#include "server/jobs/folders.h"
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

// A job, and what is known of it only in memory. Whoever needs one that has ended beyond the
// current call must share it: see JobTable::Share().
struct JobEntry {
  const std::string& id() const { return machine.job().id(); }
  int64_t sequence() const { return machine.job().sequence(); }
  const std::string& owner() const { return machine.status().owner(); }

  JobMachine machine;
  v1::StepRecord last_step;  // Spares the ranks and the watchers a read each. Empty if it has none.
  Waiters ranks;
  Waiters watchers;
  Refusals refusals;
  // That have declined it for that, since its last step.
  std::set<std::string> hosts_without_files;
  double last_loss_time = 0;  // Of a worker whose loss counted against the job.
  std::string waits_for;
  std::string preparer_says;
  std::string line;  // Its key in the Lineup.
  // Whether it is its owner's next job to start, and for how long it has been.
  bool is_owners_next = false;
  absl::Duration next_for;
  int64_t written_in = 0;  // The CommitQueue's group of its latest change.
  bool deleted = false;
};

using JobsBySequence = std::map<int64_t, JobEntry*>;

class JobTable {
 public:
  // `max_queue` limits the jobs that have not ended.
  JobTable(CommitQueue& commits, Lease lease, int max_queue)
      : commits_(commits), lease_(lease), max_queue_(max_queue) {}

  // Takes up the jobs that have not ended.
  absl::Status Restore();
  // A repeat returns the same job.
  absl::StatusOr<JobEntry*> Submit(const v1::SubmitJobRequest& request, const Principal& caller);
  // Applies the change, and queues it for the store.
  void Commit(JobEntry& entry, JobChange change, Instant now);
  // For a job that has ended.
  void Delete(JobEntry& entry);
  // Deletes a few of those that ended before `time`.
  void DeleteEndedBefore(double time);
  // Frees the ended jobs that nobody shares.
  void Unload();

  absl::StatusOr<JobEntry*> Find(std::string_view job_id);
  // By its id or its name, as control.proto says.
  absl::StatusOr<JobEntry*> Find(std::string_view job, const Principal& caller);
  std::shared_ptr<JobEntry> Share(const JobEntry& entry) const {
    return loaded_.at(entry.sequence());
  }
  // In order of submission. Those that have not ended.
  auto active() const { return std::views::values(active_); }
  int64_t last_sequence() const { return last_sequence_; }
  // Outlines, from the sequence `newest` down.
  absl::StatusOr<std::vector<v1::Job>> List(const JobFilter& filter, bool only_active,
                                            int64_t newest, size_t limit) const;

  // The record of a step that the rank's generation has decided.
  absl::StatusOr<v1::StepRecord> DecidedStep(const JobEntry& entry, const v1::RankId& id,
                                             int64_t step) const;

  const Folders& folders() const { return folders_; }

 private:
  absl::Status Restore(v1::Job job, bool from_backup);
  absl::StatusOr<JobEntry*> FindRequest(const std::string& request_id);
  JobEntry& Add(JobMachine machine);
  void File(JobEntry& entry);
  void ReadLastStep(JobEntry& entry) const;

  CommitQueue& commits_;
  const Lease lease_;
  const int max_queue_;
  int64_t last_sequence_ = 0;
  std::map<int64_t, std::shared_ptr<JobEntry>> loaded_;
  JobsBySequence active_;
  std::map<std::string, JobsBySequence> active_by_name_;
  JobsBySequence ended_;                          // The rest of those that are loaded.
  std::map<std::string, int64_t> by_request_id_;  // Of those that are loaded.
  Folders folders_{commits_.store()};
};

// The value of a record's `time`.
inline double WallTime() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_JOB_TABLE_H_
