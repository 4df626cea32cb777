#include "client/local/train.h"

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/local/job_runner.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "host/standard_streams.h"
#include "job/output/job_report.h"
#include "job/prepare/job_gpus.h"
#include "job/prepare/out_folder.h"
#include "job/prepare/prepare_job.h"
#include "job/prepare/registered_job.h"
#include "rpc/convert.h"

namespace zerod {
namespace {

class TrainCommand {
 public:
  TrainCommand(TrainOptions options, StopSignals& signals, Console& console)
      : options_(std::move(options)), signals_(signals), console_(console) {}

  absl::Status Run() {
    ZEROD_RETURN_IF_ERROR(BlameInput(FindRegistered(options_)));
    ZEROD_RETURN_IF_ERROR(BlameInput(FindGpus(options_)));
    ZEROD_ASSIGN_OR_RETURN(ConfigRequest config, CheckOptions(options_));
    ZEROD_ASSIGN_OR_RETURN(out_, OutFolder::Claim(options_.out, OutFolder::Use::kTraining));
    ZEROD_RETURN_IF_ERROR(BlameInput(Prepare(std::move(config))));

    const EarlierJob& earlier = out_->earlier();
    const JobSpec now = prepared_.comparable();
    if (const std::optional<std::string> obstacle = earlier.Obstacle(now)) {
      return out_->Refuse(*obstacle);
    }
    if (out_->HoldsResultOf(now)) {
      ZEROD_RETURN_IF_ERROR(out_->CompleteSummary());
      console_.Line(absl::StrCat("This job has already finished. The model is in ", ModelPath()));
      out_->NoteUnusedEvalData(prepared_.spec, console_);
      return absl::OkStatus();
    }
    ZEROD_ASSIGN_OR_RETURN(report_, out_->OpenReport());
    ZEROD_RETURN_IF_ERROR(out_->Begin(prepared_.spec, console_));
    ZEROD_RETURN_IF_ERROR(report_->RollBack(earlier.step()));
    ShowPlan();

    v1::SubmitJobRequest request;
    request.set_request_id("train");  // The coordinator is new, and gets no other job.
    *request.mutable_spec() = ToProto(prepared_.spec);
    *request.mutable_inheritance() = earlier.inheritance;
    runner_.emplace(options_, *out_, std::move(request), *report_, signals_, console_);
    return Conclude(runner_->Run());
  }

 private:
  std::string ModelPath() const { return std::filesystem::path(options_.out) / "model"; }

  absl::Status Prepare(ConfigRequest config) {
    const StopSignals::Handler leave_nothing(signals_, [this] {
      out_->Abandon();
      signals_.Die();
    });
    ZEROD_ASSIGN_OR_RETURN(
        prepared_, PrepareJob(options_, std::move(config), out_->earlier().spec, *out_, console_));
    prepared_.spec.device = options_.gpus.gpus.empty() ? "cpu" : "cuda";
    return absl::OkStatus();
  }

  void ShowPlan() {
    console_.Line(prepared_.plan);
    for (const std::string& warning : prepared_.warnings) console_.Note("warning: " + warning);
    const EarlierJob& earlier = out_->earlier();
    if (earlier.step() == 0) return;
    console_.Line(absl::StrCat("Resuming after step ", earlier.step(), " from ",
                               earlier.inheritance.checkpoints().kept().rbegin()->path()));
    for (const std::string& note : earlier.ResumeNotes(prepared_.spec, report_->steps())) {
      console_.Note(note);
    }
  }

  absl::Status Conclude(const absl::StatusOr<v1::JobStatus>& status) {
    RemoveUnfinished(out_->path()).IgnoreError();  // The next run tries again.
    ZEROD_RETURN_IF_ERROR(runner_->CompleteReport(status));
    if (status.ok() && status->state() == v1::JOB_STATE_SUCCEEDED) {
      const int64_t steps = status->step_state().step();
      const int64_t skipped = steps - status->step_state().applied();
      console_.Line(absl::StrFormat("Done: %s%s, final loss %.4f. The model is in %s",
                                    Counted(steps, "step"),
                                    skipped > 0 ? absl::StrCat(" (", skipped, " skipped)") : "",
                                    report_->final_loss(), ModelPath()));
      return absl::OkStatus();
    }
    if (status.ok() && status->state() == v1::JOB_STATE_FAILED) {
      return {absl::StatusCode{status->error_code()}, "the job failed: " + status->reason()};
    }
    if (!status.ok() && !absl::IsCancelled(status.status())) {
      return absl::AbortedError(absl::StrCat("the job failed: ", status.status().message()));
    }
    const int64_t saved = runner_->status().checkpoint_step();
    const bool cancelled = status.ok() && status->state() == v1::JOB_STATE_CANCELLED;
    return absl::CancelledError(absl::StrCat(
        cancelled ? "cancelled" : "stopped", " after ", Counted(report_->steps(), "step"),
        ". The same command ",
        saved > 0 ? absl::StrCat("resumes after step ", saved) : "starts again from step 1", "."));
  }

  TrainOptions options_;
  StopSignals& signals_;
  Console& console_;
  std::unique_ptr<OutFolder> out_;
  PreparedJob prepared_;
  std::optional<JobReport> report_;
  // Stays to the end, so that a signal cannot cut the clean-up short.
  std::optional<JobRunner> runner_;
};

}  // namespace

int Train(const TrainOptions& options, StopSignals& signals) {
  Console console(Console::kOwn);
  const absl::Status status = TrainCommand(options, signals, console).Run();
  return ExitAfterLocalJob(status, signals, console);
}

int ExitAfterLocalJob(const absl::Status& status, StopSignals& signals, Console& console) {
  if (!status.ok()) console.Note(status.message());
  if (signals.received() != 0) signals.Die();
  // Nothing depends on this process any more, and a signal ends it.
  AwaitPrinted(absl::InfiniteDuration());
  if (status.ok()) return kExitDone;
  return absl::IsInvalidArgument(status) ? kExitBadInput : kExitFailed;
}

}  // namespace zerod
