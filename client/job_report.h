// metrics.jsonl and summary.json. Both are copies of what the job store holds.

#ifndef ZEROD_CLIENT_JOB_REPORT_H_
#define ZEROD_CLIENT_JOB_REPORT_H_

#include <cstdint>
#include <filesystem>
#include <utility>

#include "absl/status/statusor.h"
#include "storage/files.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

inline constexpr char kMetricsFile[] = "metrics.jsonl";
inline constexpr char kSummaryFile[] = "summary.json";

class JobReport {
 public:
  // Begins an empty metrics.jsonl in `out_dir`.
  static absl::StatusOr<JobReport> Create(const std::filesystem::path& out_dir);

  // Steps come in order, from 1.
  absl::Status Add(const v1::StepRecord& record);
  // Adds the steps that are in the store, which no coordinator has open, and not yet here.
  absl::Status CatchUp(const std::filesystem::path& store_dir, std::string_view job_id);
  // For a job that has succeeded.
  absl::Status WriteSummary(const v1::JobStatus& status) const;

  int64_t steps() const { return steps_; }
  // Of the last step that had a target.
  double final_loss() const { return final_loss_; }

 private:
  explicit JobReport(File metrics);

  File metrics_;
  int64_t steps_ = 0;
  double final_loss_;
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_JOB_REPORT_H_
