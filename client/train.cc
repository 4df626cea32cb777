#include "client/train.h"

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/client.h"
#include "client/job_difference.h"
#include "client/job_report.h"
#include "client/local_cluster.h"
#include "client/out_folder.h"
#include "client/prepare_job.h"
#include "client/progress.h"
#include "core/status_macros.h"
#include "proto/convert.h"

namespace zerod {
namespace {

// Whose fault an error is. InvalidArgument, and only that, makes the exit status kExitBadInput.
absl::Status BlameInput(const absl::Status& status) {
  const bool users = absl::IsNotFound(status) || absl::IsPermissionDenied(status) ||
                     absl::IsFailedPrecondition(status) || absl::IsUnauthenticated(status);
  return users ? absl::InvalidArgumentError(status.message()) : status;
}

class TrainCommand {
 public:
  TrainCommand(const TrainOptions& options, StopSignals& signals, Console& console)
      : options_(options), signals_(signals), console_(console) {}

  absl::Status Run() {
    ZEROD_ASSIGN_OR_RETURN(ConfigRequest config, CheckOptions(options_));
    ZEROD_ASSIGN_OR_RETURN(out_, OutFolder::Claim(options_.out));
    ZEROD_RETURN_IF_ERROR(BlameInput(Prepare(std::move(config))));

    if (const std::optional<v1::Job>& previous = out_->previous();
        previous && previous->status().state() == v1::JOB_STATE_SUCCEEDED) {
      ZEROD_RETURN_IF_ERROR(CheckSameJob(*previous));
      if (IsDirectory(out_->model())) return ShowFinished(*previous);
    }
    ZEROD_RETURN_IF_ERROR(out_->Begin(request_.spec().model_dir(), console_));
    ZEROD_ASSIGN_OR_RETURN(JobReport report, JobReport::Create(out_->path()));
    console_.Line(prepared_.plan);
    for (const std::string& warning : prepared_.warnings) console_.Note("warning: " + warning);

    const absl::StatusOr<v1::JobStatus> status = RunOnCluster(report);
    if (!status.ok()) {
      // Steps that were decided as the watch broke. The error to show is the job's own.
      report.CatchUp(out_->store(), job_id_).IgnoreError();
      if (signals_.received() == 0) return status.status();
      return absl::CancelledError(absl::StrCat("stopped after ", Counted(report.steps(), "step"),
                                               ". The same command starts again from step 1."));
    }
    ZEROD_RETURN_IF_ERROR(report.WriteSummary(*status));
    const int64_t skipped = report.steps() - status->step_state().applied();
    console_.Line(absl::StrFormat("Done: %s%s, final loss %.4f. The model is in %s",
                                  Counted(report.steps(), "step"),
                                  skipped > 0 ? absl::StrCat(" (", skipped, " skipped)") : "",
                                  report.final_loss(), ModelPath()));
    return absl::OkStatus();
  }

 private:
  std::string ModelPath() const { return std::filesystem::path(options_.out) / "model"; }

  absl::Status Prepare(ConfigRequest config) {
    const StopSignals::Handler leave_nothing(signals_, [this] {
      out_->Abandon();
      signals_.Die();
    });
    ZEROD_ASSIGN_OR_RETURN(prepared_,
                           PrepareJob(options_, std::move(config), out_->new_tokens(), console_));
    prepared_.spec.out_dir = out_->path();
    prepared_.spec.token_cache = out_->tokens();
    request_.set_request_id("train");  // The coordinator is new, and gets no other job.
    *request_.mutable_spec() = ToProto(prepared_.spec);
    *request_.mutable_fingerprints() = prepared_.fingerprints;
    return absl::OkStatus();
  }

  absl::Status CheckSameJob(const v1::Job& finished) const {
    constexpr size_t kMostShown = 6;
    std::vector<std::string> differences = JobDifferences(finished, request_);
    if (differences.empty()) return absl::OkStatus();
    if (const size_t count = differences.size(); count > kMostShown + 1) {
      differences.resize(kMostShown);
      differences.push_back(absl::StrCat("and ", count - kMostShown, " more"));
    }
    return absl::InvalidArgumentError(
        absl::StrCat("--out ", options_.out, " holds another job, which has finished: ",
                     absl::StrJoin(differences, "; "), ". Choose another --out."));
  }

  absl::Status ShowFinished(const v1::Job& job) {
    // `train` may have been killed between the job's end and its summary.
    if (!IsFile(out_->path() / kSummaryFile)) {
      ZEROD_ASSIGN_OR_RETURN(JobReport report, JobReport::Create(out_->path()));
      ZEROD_RETURN_IF_ERROR(report.CatchUp(out_->store(), job.id()));
      ZEROD_RETURN_IF_ERROR(report.WriteSummary(job.status()));
    }
    console_.Line(absl::StrCat("This job has already finished. The model is in ", ModelPath()));
    return absl::OkStatus();
  }

  // Returns the status of a job that succeeded. Either way, no process is left.
  absl::StatusOr<v1::JobStatus> RunOnCluster(JobReport& report) {
    Progress progress(console_, request_.spec().steps());
    ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<LocalCluster> cluster,
                           LocalCluster::Start({.store = out_->store(),
                                                .logs = out_->logs(),
                                                .workers = request_.spec().workers(),
                                                .rank_program = options_.rank_program,
                                                .lease = options_.lease}));
    ZEROD_ASSIGN_OR_RETURN(client_, Client::Connect(cluster->endpoint()));
    interrupt_.emplace(signals_, [this] { client_->Interrupt(); });

    absl::StatusOr<v1::JobStatus> status = SubmitAndWatch(report, progress);
    if (absl::IsUnavailable(status.status())) {
      return absl::AbortedError(
          absl::StrCat("the job failed: ", cluster->ExplainLostCoordinator(status.status())));
    }
    if (!status.ok() || status->state() == v1::JOB_STATE_SUCCEEDED) return status;
    return absl::Status(
        absl::StatusCode{status->error_code()},
        absl::StrCat("the job failed: ", cluster->ExplainFailure(status->reason())));
  }

  absl::StatusOr<v1::JobStatus> SubmitAndWatch(JobReport& report, Progress& progress) {
    ZEROD_ASSIGN_OR_RETURN(const v1::Job job, client_->Submit(request_));
    job_id_ = job.id();
    // Every worker had joined, and no other will come.
    if (job.status().state() == v1::JOB_STATE_QUEUED) {
      return absl::AbortedError(
          absl::StrCat("a worker left before the job began: see ", out_->logs().native()));
    }
    return client_->Watch(job_id_, 0, [&](const v1::WatchJobResponse& news) {
      for (const v1::StepRecord& record : news.steps()) {
        ZEROD_RETURN_IF_ERROR(report.Add(record));
        progress.Add(record);
      }
      return absl::OkStatus();
    });
  }

  const TrainOptions& options_;
  StopSignals& signals_;
  Console& console_;
  std::unique_ptr<OutFolder> out_;
  PreparedJob prepared_;
  v1::SubmitJobRequest request_;
  std::string job_id_;
  std::unique_ptr<Client> client_;
  // Stays to the end, so that a signal cannot cut the clean-up short.
  std::optional<StopSignals::Handler> interrupt_;
};

}  // namespace

int Train(const TrainOptions& options, StopSignals& signals) {
  Console console;
  TrainCommand command(options, signals, console);
  const absl::Status status = command.Run();
  if (!status.ok()) console.Note(status.message());
  if (signals.received() != 0) signals.Die();
  if (status.ok()) return kExitDone;
  return absl::IsInvalidArgument(status) ? kExitBadInput : kExitFailed;
}

}  // namespace zerod
