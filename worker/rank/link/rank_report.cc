#include "worker/rank/link/rank_report.h"

#include <cstdio>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// Shared, since a frozen rank of an earlier generation may still have its own.
absl::StatusOr<std::unique_ptr<FileLock>> LockFolder(const fs::path& out_dir) {
  constexpr absl::Duration kPause = absl::Milliseconds(100);
  const fs::path path = out_dir / kLockFile;
  ZEROD_RETURN_IF_ERROR(CreateDirectories(path.parent_path()));
  // Somebody who is about to be refused has the lock for a moment.
  for (absl::Duration waited; waited <= absl::Seconds(30); waited += kPause) {
    auto lock = FileLock::Take(path, FileLock::Mode::kShared);
    if (!absl::IsAborted(lock.status())) return lock;
    absl::SleepFor(kPause);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--out ", out_dir.native(), ": a `zerod train` has taken it over"));
}

// The rank before this one may only be frozen, and add a line when it wakes. It then writes to a
// file that no longer has a name.
absl::Status ReplaceWithCopy(const fs::path& path,
                             const std::function<absl::Status()>& last_check) {
  if (!IsFile(path)) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(path));
  std::error_code error;
  fs::copy_file(path, staged.path(), error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot copy " + path.native());
  ZEROD_ASSIGN_OR_RETURN(const File copy, File::Open(staged.path()));
  ZEROD_RETURN_IF_ERROR(copy.Sync());
  ZEROD_RETURN_IF_ERROR(last_check());
  ZEROD_RETURN_IF_ERROR(staged.Publish());
  staged.RemoveAbandoned();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RankReport> RankReport::Open(const JobSpec& job, int64_t step,
                                            const std::function<absl::Status()>& check_current,
                                            JobReport::History history) {
  const fs::path out_dir = job.out_dir;
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<FileLock> lock, LockFolder(out_dir));
  ZEROD_RETURN_IF_ERROR(ReplaceWithCopy(out_dir / kMetricsFile, check_current));
  ZEROD_ASSIGN_OR_RETURN(JobReport report, JobReport::Open(out_dir));
  ZEROD_RETURN_IF_ERROR(check_current());
  ZEROD_RETURN_IF_ERROR(RemoveAll(out_dir / kSummaryFile));
  ZEROD_RETURN_IF_ERROR(report.RollBack(step));
  report.AwaitEvaluationsOf(job);
  if (step == kEveryStep) step = report.steps();
  return RankReport(std::move(lock), std::move(report), step, std::move(history));
}

void RankReport::Add(v1::StepRecord record) {
  unwritten_.push_back(std::move(record));
  const bool was_failing = failed_;
  if (const absl::Status status = Flush(); !status.ok() && !was_failing) {
    absl::FPrintF(stderr, "warning: %s. It is retried after each step.\n", status.message());
  }
}

void RankReport::AddEvaluation(int64_t step, double loss) {
  if (!unwritten_.empty()) return unwritten_.back().set_eval_loss(loss);
  failed_ |= !report_.AddEvaluation(step, loss).ok();  // The job store then gives the line.
}

absl::Status RankReport::Flush() {
  if (std::exchange(failed_, true)) ZEROD_RETURN_IF_ERROR(report_.RollBack(report_.steps()));
  ZEROD_RETURN_IF_ERROR(report_.Mend(written_, history_));
  for (; !unwritten_.empty(); unwritten_.pop_front()) {
    ZEROD_RETURN_IF_ERROR(report_.Add(unwritten_.front()));
    written_ = report_.steps();
  }
  failed_ = false;
  return absl::OkStatus();
}

absl::Status RankReport::RollBack(int64_t step) {
  unwritten_.clear();
  written_ = step;
  return report_.RollBack(step);
}

absl::Status RankReport::Sync() {
  ZEROD_RETURN_IF_ERROR(Flush());
  return report_.Sync();
}

absl::Status RankReport::WriteSummary(const v1::JobStatus& status) {
  ZEROD_RETURN_IF_ERROR(Flush());
  return report_.WriteSummary(status);
}

}  // namespace zerod
