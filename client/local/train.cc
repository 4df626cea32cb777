#include "client/local/train.h"

#include <cmath>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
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
#include "job/output/trackers.h"
#include "job/prepare/job_gpus.h"
#include "job/prepare/out_folder.h"
#include "job/prepare/prepare_job.h"
#include "job/prepare/registered_job.h"
#include "job/prepare/stored_inputs.h"
#include "rpc/convert.h"
#include "storage/files.h"

namespace zerod {
namespace {

class TrainCommand {
 public:
  TrainCommand(TrainOptions options, StopSignals& signals, Console& console)
      : options_(std::move(options)), signals_(signals), console_(console) {}

  absl::Status Run() {
    ZEROD_RETURN_IF_ERROR(BlameInput(FindRegistered(options_)));
    ZEROD_RETURN_IF_ERROR(BlameInput(FindGpus(options_)));
    ZEROD_RETURN_IF_ERROR(BlameInput(DownloadInputs(options_, console_)));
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
      console_.Line("This job has already finished. " + WhereTheResultIs());
      // They may have been down when it ended.
      Trackers(out_->path(), [this](const std::string& line) {
        console_.Note(line);
      }).StartIfWanted();
      out_->NoteUnusedEvalData(prepared_.spec, console_);
      return absl::OkStatus();
    }
    ZEROD_ASSIGN_OR_RETURN(report_, out_->OpenReport());
    ZEROD_RETURN_IF_ERROR(out_->Begin(prepared_.spec, console_));
    ZEROD_RETURN_IF_ERROR(report_->RollBack(earlier.step()));
    report_->AwaitEvaluationsOf(prepared_.spec);
    ShowPlan();

    v1::SubmitJobRequest request;
    request.set_request_id("train");  // The coordinator is new, and gets no other job.
    *request.mutable_spec() = ToProto(prepared_.spec);
    *request.mutable_inheritance() = earlier.inheritance;
    runner_.emplace(options_, *out_, std::move(request), *report_, signals_, console_);
    return Conclude(runner_->Run());
  }

  // After Run() has succeeded.
  const v1::Evaluation& evaluation() const { return runner_->status().evaluation(); }

 private:
  std::string WhereTheResultIs() const {
    const std::filesystem::path name = out_->result(prepared_.spec).filename();
    return absl::StrCat("The ", name.native(), " is in ", (options_.out / name).native());
  }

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
    options_.only_evaluates ? console_.Note(prepared_.plan) : console_.Line(prepared_.plan);
    for (const std::string& warning : prepared_.warnings) console_.Note("warning: " + warning);
    const EarlierJob& earlier = out_->earlier();
    if (earlier.step() == 0) return;
    console_.Line(absl::StrCat("Resuming after step ", earlier.step(), " from ",
                               earlier.inheritance.checkpoints().kept().rbegin()->path()));
    for (const std::string& note : earlier.ResumeNotes(prepared_.spec, report_->steps())) {
      console_.Note(note);
    }
  }

  void ShowResult(const v1::JobStatus& status) {
    const int64_t steps = status.step_state().step();
    const int64_t skipped = steps - status.step_state().applied();
    if (steps < prepared_.spec.steps) {
      console_.Line(absl::StrCat("Stopped early, after ",
                                 Counted(prepared_.spec.patience, "evaluation"), " with no gain."));
    }
    if (const v1::Evaluation& best = status.result().best(); best.step() > 0) {
      console_.Line(absl::StrFormat(
          "The result has the weights of step %d, with the least evaluation loss: %.4f",
          best.step(), best.loss()));
    } else if (prepared_.spec.keep_best) {
      console_.Note(
          "warning: the result has the last weights, since the ranks found none to be the best");
    }
    console_.Line(absl::StrFormat("Done: %s%s, final loss %.4f. %s", Counted(steps, "step"),
                                  skipped > 0 ? absl::StrCat(" (", skipped, " skipped)") : "",
                                  report_->final_loss(), WhereTheResultIs()));
  }

  absl::Status Conclude(const absl::StatusOr<v1::JobStatus>& status) {
    RemoveUnfinished(out_->stored()).IgnoreError();  // The next run tries again.
    ZEROD_RETURN_IF_ERROR(runner_->CompleteReport(status));
    if (status.ok() && status->state() == v1::JOB_STATE_SUCCEEDED) {
      if (!options_.only_evaluates) ShowResult(*status);
      return absl::OkStatus();
    }
    if (status.ok() && status->state() == v1::JOB_STATE_FAILED) {
      return {absl::StatusCode{status->error_code()}, "the job failed: " + status->reason()};
    }
    if (!status.ok() && !absl::IsCancelled(status.status())) {
      return absl::AbortedError(absl::StrCat("the job failed: ", status.status().message()));
    }
    if (options_.only_evaluates) return absl::CancelledError("stopped");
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

absl::Status EvaluateAndShow(EvalOptions options, StopSignals& signals, Console& console) {
  ZEROD_ASSIGN_OR_RETURN(const StagedPath folder, StagedPath::Temporary());
  options.job.out = folder.path();
  TrainCommand command(options.job, signals, console);
  ZEROD_RETURN_IF_ERROR(command.Run());
  const double loss = command.evaluation().loss();
  const int64_t targets = command.evaluation().targets();
  const nlohmann::ordered_json json = {
      {"eval_loss", loss}, {"perplexity", std::exp(loss)}, {"targets", targets}};
  console.Line(options.json
                   ? json.dump()
                   : absl::StrFormat("eval_loss %.4f\nperplexity %.2f", loss, std::exp(loss)));
  return absl::OkStatus();
}

}  // namespace

int Evaluate(const EvalOptions& options, StopSignals& signals) {
  Console console(Console::kOwn);
  return ExitAfterLocalJob(EvaluateAndShow(options, signals, console), signals, console);
}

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
