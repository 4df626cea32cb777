#include "job/output/job_report.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/config/flat_json.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "storage/files.h"
#include "storage/objects/cache.h"

namespace zerod {
namespace {

// JSON has no Inf or NaN.
std::string JsonNumber(double value) {
  if (!std::isfinite(value)) return "null";
  std::string text = ExactText(value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

std::string WithEvalLoss(std::string_view line, double loss) {
  constexpr std::string_view kKey = R"(, "eval_loss": )";
  return absl::StrCat(line.substr(0, std::min(line.find(kKey), line.rfind('}'))), kKey,
                      JsonNumber(loss), "}\n");
}

struct MetricsLine {
  int64_t step = 0;
  std::optional<double> loss;  // Unless the step had no target.
};

std::optional<MetricsLine> ParseLine(std::string_view text) {
  const FlatJson values =
      text.ends_with('\n') ? FlattenJson(text).value_or(FlatJson()) : FlatJson();
  const JsonLeaf* step = FindLeaf(values, "step");
  const JsonLeaf* loss = FindLeaf(values, "loss");
  const JsonLeaf* norm = FindLeaf(values, "grad_norm");
  const JsonLeaf* skipped = FindLeaf(values, "skipped");
  if (step == nullptr || loss == nullptr || norm == nullptr || skipped == nullptr) return {};
  MetricsLine line{.step = step->whole()};
  // A step is skipped for a norm that is not finite, or else for having no target.
  if (!skipped->is_true() || norm->kind == JsonLeaf::Kind::kNull) {
    line.loss = loss->kind == JsonLeaf::Kind::kNull ? std::nan("") : loss->number;
  }
  return line;
}

}  // namespace

absl::StatusOr<JobReport> JobReport::Open(const std::filesystem::path& out_dir) {
  JobReport report(out_dir / kMetricsFile);
  report.file_.reset(std::fopen(report.path_.c_str(), "a+e"));
  ZEROD_RETURN_IF_ERROR(report.Check(report.file_ != nullptr));
  return report;
}

absl::Status JobReport::Check(bool ok) const {
  return ok ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + path_.native());
}

absl::StatusOr<std::string> JobReport::LineBefore(int64_t end) const {
  constexpr int64_t kLongestLine = 512;
  std::string text(std::min(end, kLongestLine), '\0');
  ZEROD_RETURN_IF_ERROR(Check(pread(fileno(file_.get()), text.data(), text.size(),
                                    end - std::ssize(text)) == std::ssize(text)));
  return text.erase(0, std::string_view(text).substr(0, text.size() - 1).rfind('\n') + 1);
}

// From the end, so that a long history costs nothing.
absl::Status JobReport::RollBack(int64_t step) {
  if (steps_ > step) waiting_line_.clear();
  ZEROD_RETURN_IF_ERROR(WriteWaitingLine());
  const int file = fileno(file_.get());
  int64_t kept = 0;
  steps_ = 0;
  final_loss_ = std::nan("");
  for (int64_t end = lseek(file, 0, SEEK_END); end > 0;) {
    ZEROD_ASSIGN_OR_RETURN(const std::string text, LineBefore(end));
    if (const std::optional<MetricsLine> line = ParseLine(text); line && line->step <= step) {
      kept = std::max(kept, end);
      steps_ = std::max(steps_, line->step);
      if (line->loss) {
        final_loss_ = *line->loss;
        break;
      }
    }
    end -= std::ssize(text);
  }
  bytes_ = kept;
  return Check(ftruncate(file, kept) == 0);
}

bool JobReport::HasItsName() const {
  struct stat named{};
  struct stat own{};
  return stat(path_.c_str(), &named) == 0 && fstat(fileno(file_.get()), &own) == 0 &&
         named.st_dev == own.st_dev && named.st_ino == own.st_ino;
}

bool JobReport::IsIntact() const {
  return HasItsName() && lseek(fileno(file_.get()), 0, SEEK_END) == bytes_;
}

// The file that has lost its name still has the steps of earlier runs, which the store lacks.
absl::Status JobReport::Reopen() {
  ZEROD_RETURN_IF_ERROR(RemoveAll(path_));
  ZEROD_ASSIGN_OR_RETURN(File copy, File::Create(path_));
  std::string piece(1 << 16, '\0');
  for (ssize_t size = 0;
       (size = pread(fileno(file_.get()), piece.data(), piece.size(), copy.size())) > 0;) {
    ZEROD_RETURN_IF_ERROR(copy.Append(std::string_view(piece).substr(0, size)));
  }
  ZEROD_ASSIGN_OR_RETURN(JobReport reopened, Open(path_.parent_path()));
  file_ = std::move(reopened.file_);
  return absl::OkStatus();
}

absl::Status JobReport::Rewrite(int64_t step, const History& history) {
  ZEROD_ASSIGN_OR_RETURN(std::vector<v1::StepRecord> records, history(0));
  if (!HasItsName()) ZEROD_RETURN_IF_ERROR(Reopen());
  const int64_t inherited = records.empty() ? step : records[0].decision().next().step() - 1;
  ZEROD_RETURN_IF_ERROR(RollBack(std::min(step, inherited)));
  while (!records.empty()) {
    for (const v1::StepRecord& record : records) {
      if (record.decision().next().step() > step) return absl::OkStatus();
      ZEROD_RETURN_IF_ERROR(Add(record));
    }
    ZEROD_ASSIGN_OR_RETURN(records, history(steps_));
  }
  return absl::OkStatus();
}

absl::Status JobReport::Mend(int64_t step, const History& history) {
  return steps_ >= step && IsIntact() ? absl::OkStatus() : Rewrite(step, history);
}

absl::Status JobReport::Add(const v1::StepRecord& record) {
  ZEROD_RETURN_IF_ERROR(WriteWaitingLine());
  const v1::StepDecision& decision = record.decision();
  waiting_line_ = absl::StrFormat(
      R"({"step": %d, "loss": %s, "lr": %s, "grad_norm": %s, "loss_scale": %s, "skipped": %v, )"
      R"("tokens": %d, "seconds": %s, "workers": %d})"
      "\n",
      decision.next().step(), JsonNumber(decision.loss()), JsonNumber(decision.lr()),
      JsonNumber(decision.grad_norm()), JsonNumber(decision.loss_scale()),
      decision.action() != v1::STEP_ACTION_APPLY, decision.tokens(), JsonNumber(record.seconds()),
      record.workers());
  if (record.has_eval_loss()) waiting_line_ = WithEvalLoss(waiting_line_, record.eval_loss());
  if (record.has_eval_loss() || !job_ || !job_->EvaluatesAfter(decision.next().step())) {
    ZEROD_RETURN_IF_ERROR(WriteWaitingLine());
  }
  steps_ = decision.next().step();
  if (decision.action() != v1::STEP_ACTION_SKIP_NO_TARGETS) final_loss_ = decision.loss();
  return absl::OkStatus();
}

absl::Status JobReport::AddEvaluation(int64_t step, double loss) {
  if (step != steps_ || step == 0 || !IsIntact()) return absl::OkStatus();
  if (waiting_line_.empty()) {  // The job stopped between the step and its evaluation.
    ZEROD_ASSIGN_OR_RETURN(std::string last, LineBefore(bytes_));
    if (last == WithEvalLoss(last, loss)) return absl::OkStatus();
    ZEROD_RETURN_IF_ERROR(Check(ftruncate(fileno(file_.get()), bytes_ - std::ssize(last)) == 0));
    bytes_ -= std::ssize(last);
    waiting_line_ = std::move(last);
  }
  waiting_line_ = WithEvalLoss(waiting_line_, loss);
  return WriteWaitingLine();
}

// Unbuffered, so that nothing of a failed write turns up later.
absl::Status JobReport::WriteWaitingLine() {
  const std::string line = std::exchange(waiting_line_, "");
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t written = write(fileno(file_.get()), rest.data(), rest.size());
    ZEROD_RETURN_IF_ERROR(Check(written > 0));
    rest.remove_prefix(written);
  }
  bytes_ += std::ssize(line);
  return absl::OkStatus();
}

absl::Status JobReport::Sync() {
  ZEROD_RETURN_IF_ERROR(WriteWaitingLine());
  return Check(fsync(fileno(file_.get())) == 0);
}

absl::Status JobReport::WriteSummary(const v1::JobStatus& status) {
  ZEROD_RETURN_IF_ERROR(Sync());  // A summary vouches for the metrics.
  const v1::StepState& state = status.step_state();
  const v1::JobResult& result = status.result();
  std::string evaluation;
  if (status.has_evaluation()) {
    const double loss = (result.has_best() ? result.best() : status.evaluation()).loss();
    absl::StrAppend(&evaluation, "\n  \"eval_loss\": ", JsonNumber(loss), ",");
  }
  if (result.has_best())
    absl::StrAppend(&evaluation, "\n  \"best_step\": ", result.best().step(), ",");
  return WriteFileAtomically(
      path_.parent_path() / kSummaryFile,
      absl::StrFormat(R"({
  "steps": %d,
  "skipped_steps": %d,
  "recoveries": %d,
  "repeated_steps": %d,
  "final_loss": %s,%s
  "weights_hash": %s,
  "peak_rss_bytes": [%s]
}
)",
                      state.step(), state.step() - state.applied(), status.recoveries(),
                      status.repeated_steps(), JsonNumber(final_loss_), evaluation,
                      JsonLeaf::String(result.weights_hash()).text,
                      absl::StrJoin(result.peak_rss_bytes(), ", ")));
}

absl::Status UploadReport(const std::filesystem::path& out_dir) {
  ZEROD_RETURN_IF_ERROR(Upload(out_dir / kMetricsFile));
  return Upload(out_dir / kSummaryFile);
}

absl::StatusOr<v1::JobResult> ReadResult(const std::filesystem::path& out_dir) {
  const std::filesystem::path path = out_dir / kSummaryFile;
  ZEROD_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 1 << 20));
  v1::JobResult result;
  try {
    const nlohmann::json summary = nlohmann::json::parse(text);
    result.set_weights_hash(summary.at("weights_hash").get<std::string>());
    for (const nlohmann::json& peak : summary.at("peak_rss_bytes")) {
      result.add_peak_rss_bytes(peak.get<int64_t>());
    }
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError(path.native() + " is damaged: " + error.what());
  }
  return result;
}

}  // namespace zerod
