// What people see of a job: its status, and the stream of its steps and events.

#ifndef ZEROD_SERVER_JOBS_JOB_VIEW_H_
#define ZEROD_SERVER_JOBS_JOB_VIEW_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/commit_queue.h"
#include "server/jobs/job_table.h"
#include "zerod/v1/control.pb.h"

namespace zerod {

v1::JobStatus StatusOf(const JobEntry& entry, std::span<const std::string> free_workers);
v1::RankStatus RankStatusOf(const JobMachine& machine, int rank);
// For a list: without what is large.
v1::Job OutlineOf(const JobEntry& entry);

// How far a WatchJob stream has got. Only one that is behind reads the history.
class Watch {
 public:
  Watch(const JobEntry& entry, const CommitQueue& history, const v1::WatchJobRequest& request)
      : entry_(entry),
        history_(history),
        after_step_(request.after_step()),
        after_event_(request.after_event()) {}

  // The next message, or the stream's end. Nothing if the watcher is up to date.
  std::optional<absl::StatusOr<v1::WatchJobResponse>> Poll(
      std::span<const std::string> free_workers);
  void Close() { closed_ = true; }

 private:
  const JobEntry& entry_;
  const CommitQueue& history_;
  int64_t after_step_;
  int64_t after_event_;
  std::optional<std::string> sent_status_;
  bool closed_ = false;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_JOB_VIEW_H_
