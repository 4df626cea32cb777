#include "client/local/run_script.h"

#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/local/job_runner.h"
#include "core/status_macros.h"
#include "job/prepare/job_gpus.h"
#include "job/prepare/prepare_job.h"
#include "job/prepare/script_job.h"
#include "rpc/conventions.h"
#include "rpc/convert.h"
#include "storage/descriptor.h"

namespace zerod {

absl::Status RunScript(const ScriptSpec& script, TrainOptions options, StopSignals& signals,
                       Console& console) {
  // Every process below this one inherits them.
  const Descriptor output(dup(STDOUT_FILENO));
  const Descriptor errors(dup(STDERR_FILENO));
  setenv(kScriptOutputVariable, absl::StrCat(output.get(), ",", errors.get()).c_str(),
         /*overwrite=*/1);

  ZEROD_RETURN_IF_ERROR(BlameInput(CheckScriptExists(script)));
  ZEROD_RETURN_IF_ERROR(BlameInput(FindGpus(options)));
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<OutFolder> out,
                         OutFolder::Claim(options.out, OutFolder::Use::kScript));
  ZEROD_ASSIGN_OR_RETURN(const PreparedJob job, BeginScriptJob(script, options, *out, console));
  ZEROD_ASSIGN_OR_RETURN(JobReport report, JobReport::Open(out->path()));
  ZEROD_RETURN_IF_ERROR(report.RollBack(kEveryStep));
  console.Note(absl::StrCat(job.plan, ". Its metrics go to ", options.out));

  v1::SubmitJobRequest request;
  request.set_request_id("run");  // The coordinator is new, and gets no other job.
  *request.mutable_spec() = ToProto(job.spec);
  JobRunner runner(options, *out, std::move(request), report, signals, console);
  const absl::StatusOr<v1::JobStatus> end = runner.Run();
  ZEROD_RETURN_IF_ERROR(runner.CompleteReport(end));
  if (end.ok() && end->state() == v1::JOB_STATE_SUCCEEDED) return absl::OkStatus();
  if (end.ok() ? end->state() == v1::JOB_STATE_CANCELLED : absl::IsCancelled(end.status())) {
    return absl::CancelledError("the script was stopped");
  }
  return absl::AbortedError(
      absl::StrCat("the job failed: ", end.ok() ? end->reason() : end.status().message()));
}

}  // namespace zerod
