#ifndef ZEROD_WORKER_RANK_LINK_RANK_REPORT_H_
#define ZEROD_WORKER_RANK_LINK_RANK_REPORT_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "job/output/job_report.h"
#include "storage/file_lock.h"

namespace zerod {

// Rank 0's care of metrics.jsonl and summary.json, for a job that no `zerod train` watches.
class RankReport {
 public:
  // Takes the metrics over as they were after `step`, unless `check_current` fails just before.
  // While it exists, no `zerod train` or preparation can claim the folder.
  // `history` too must fail once the generation has ended.
  static absl::StatusOr<RankReport> Open(const JobSpec& job, int64_t step,
                                         const std::function<absl::Status()>& check_current,
                                         JobReport::History history);

  // A step that cannot be written is kept for the next call.
  void Add(v1::StepRecord record);
  void AddEvaluation(int64_t step, double loss);
  absl::Status RollBack(int64_t step);
  // A checkpoint or a result must not get ahead of the metrics, which nobody could complete.
  absl::Status Sync();
  absl::Status WriteSummary(const v1::JobStatus& status);

 private:
  RankReport(std::unique_ptr<FileLock> lock, JobReport report, int64_t step,
             JobReport::History history)
      : lock_(std::move(lock)),
        report_(std::move(report)),
        written_(step),
        history_(std::move(history)) {}

  absl::Status Flush();

  std::unique_ptr<FileLock> lock_;
  JobReport report_;
  int64_t written_;  // The step that the file should end with.
  JobReport::History history_;
  std::deque<v1::StepRecord> unwritten_;
  bool failed_ = false;  // The last write did, and may have left part of a line.
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_LINK_RANK_REPORT_H_
