// metrics.jsonl and summary.json. Both are copies of what the job store holds, but the metrics also
// have the steps of the earlier runs that a job continues.

#ifndef ZEROD_JOB_OUTPUT_JOB_REPORT_H_
#define ZEROD_JOB_OUTPUT_JOB_REPORT_H_

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

inline constexpr char kMetricsFile[] = "metrics.jsonl";
inline constexpr char kSummaryFile[] = "summary.json";
// Held by whoever writes the two. It is also the mark of a folder that zerod has written to.
inline constexpr char kLockFile[] = "state/zerod.lock";
// For RollBack(), to keep all the steps.
inline constexpr int64_t kEveryStep = std::numeric_limits<int64_t>::max();

class JobReport {
 public:
  // Gives the job store's next steps after that one, in order. None once there are no more.
  using History = std::function<absl::StatusOr<std::vector<v1::StepRecord>>(int64_t after_step)>;

  // Opens the metrics.jsonl in `out_dir`, or begins one. Then call RollBack() or CatchUp().
  static absl::StatusOr<JobReport> Open(const std::filesystem::path& out_dir);

  // The line of a step after which `job` evaluates will wait for that, or for any other call.
  void AwaitEvaluationsOf(JobSpec job) { job_ = std::move(job); }

  // Steps come in order.
  absl::Status Add(const v1::StepRecord& record);
  // Does nothing unless `step` is the last one.
  absl::Status AddEvaluation(int64_t step, double loss);
  absl::Status WriteWaitingLine();
  // Drops the steps after `step`, and what a crash left of a line.
  absl::Status RollBack(int64_t step);
  // Makes the metrics agree with the store, which no coordinator has open, and syncs them.
  absl::Status CatchUp(const std::filesystem::path& store_dir);
  // Whether nobody else has deleted, replaced, cut or lengthened the file.
  bool IsIntact() const;
  // Writes the steps up to `step` anew, unless the file is intact and has got that far. It changes
  // nothing if `history` fails at once.
  absl::Status Mend(int64_t step, const History& history);
  absl::Status Sync();
  // For a job that has succeeded.
  absl::Status WriteSummary(const v1::JobStatus& status);

  int64_t steps() const { return steps_; }
  // Of the last step that had a target.
  double final_loss() const { return final_loss_; }

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  explicit JobReport(std::filesystem::path path) : path_(std::move(path)) {}

  absl::Status Check(bool ok) const;
  absl::StatusOr<std::string> LineBefore(int64_t end) const;
  bool HasItsName() const;
  absl::Status Reopen();
  absl::Status Rewrite(int64_t step, const History& history);

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Closer> file_;
  std::optional<JobSpec> job_;
  std::string waiting_line_;
  int64_t bytes_ = 0;
  int64_t steps_ = 0;
  double final_loss_ = 0;
};

// If `out_dir` is a URL, stores those of the two files that its LocalPath() has.
absl::Status UploadReport(const std::filesystem::path& out_dir);
// What the summary.json in `out_dir` says of the result.
absl::StatusOr<v1::JobResult> ReadResult(const std::filesystem::path& out_dir);

}  // namespace zerod

#endif  // ZEROD_JOB_OUTPUT_JOB_REPORT_H_
