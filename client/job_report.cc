#include "client/job_report.h"

#include <charconv>
#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/flat_json.h"
#include "core/status_macros.h"
#include "storage/job_store.h"

namespace zerod {
namespace {

// The shortest text that reads back as the same double. JSON has no Inf or NaN.
std::string JsonNumber(double value) {
  if (!std::isfinite(value)) return "null";
  char buffer[32];
  std::string text(buffer, std::to_chars(buffer, std::end(buffer), value).ptr);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

}  // namespace

JobReport::JobReport(File metrics) : metrics_(std::move(metrics)), final_loss_(std::nan("")) {}

absl::StatusOr<JobReport> JobReport::Create(const std::filesystem::path& out_dir) {
  std::error_code ignored;  // Creating the file reports it.
  std::filesystem::remove(out_dir / kMetricsFile, ignored);
  ZEROD_ASSIGN_OR_RETURN(File metrics, File::Create(out_dir / kMetricsFile));
  return JobReport(std::move(metrics));
}

absl::Status JobReport::Add(const v1::StepRecord& record) {
  const v1::StepDecision& decision = record.decision();
  ZEROD_RETURN_IF_ERROR(metrics_.Append(absl::StrFormat(
      R"({"step": %d, "loss": %s, "lr": %s, "grad_norm": %s, "loss_scale": %s, "skipped": %v, )"
      R"("tokens": %d, "seconds": %s, "workers": %d})"
      "\n",
      decision.next().step(), JsonNumber(decision.loss()), JsonNumber(decision.lr()),
      JsonNumber(decision.grad_norm()), JsonNumber(decision.loss_scale()),
      decision.action() != v1::STEP_ACTION_APPLY, decision.tokens(), JsonNumber(record.seconds()),
      record.workers())));
  steps_ = decision.next().step();
  if (decision.action() != v1::STEP_ACTION_SKIP_NO_TARGETS) final_loss_ = decision.loss();
  return absl::OkStatus();
}

absl::Status JobReport::CatchUp(const std::filesystem::path& store_dir, std::string_view job_id) {
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<JobStore> store,
                         JobStore::Open(store_dir, JobStore::Mode::kReadOnly));
  while (true) {
    ZEROD_ASSIGN_OR_RETURN(const std::vector<v1::StepRecord> records,
                           store->ReadSteps(job_id, steps_, /*limit=*/1000));
    if (records.empty()) return absl::OkStatus();
    for (const v1::StepRecord& record : records) ZEROD_RETURN_IF_ERROR(Add(record));
  }
}

absl::Status JobReport::WriteSummary(const v1::JobStatus& status) const {
  ZEROD_RETURN_IF_ERROR(metrics_.Sync());  // A summary vouches for the metrics.
  const v1::StepState& state = status.step_state();
  return WriteFileAtomically(
      metrics_.path().parent_path() / kSummaryFile,
      absl::StrFormat(R"({
  "steps": %d,
  "skipped_steps": %d,
  "recoveries": %d,
  "final_loss": %s,
  "weights_hash": %s,
  "peak_rss_bytes": [%s]
}
)",
                      state.step(), state.step() - state.applied(), status.generation() - 1,
                      JsonNumber(final_loss_),
                      JsonLeaf::String(status.result().weights_hash()).text,
                      absl::StrJoin(status.result().peak_rss_bytes(), ", ")));
}

}  // namespace zerod
