#include "job/output/trackers.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/config/relaxed_json.h"
#include "core/status_macros.h"
#include "host/gpu.h"
#include "host/python.h"
#include "storage/files.h"

namespace zerod {

absl::Status WriteTrackerSettings(const JobSpec& job, const std::string& config_json) {
  const nlohmann::json settings = {
      {"config",
       nlohmann::json::parse(StrictJson(config_json), nullptr, /*allow_exceptions=*/false)},
      {"evaluates", job.EvaluatesAfter(job.steps)},
      {"eval_every", job.eval_every},
      {"steps", job.steps}};
  return WriteFileAtomically(std::filesystem::path(job.out_dir) / kTrackerSettings,
                             settings.dump());
}

void Trackers::StartIfWanted() {
  if (started_ || !IsFile(out_dir_ / kTrackerSettings)) return;
  started_ = true;
  if (const absl::Status status = Start(); !status.ok()) {
    note_(absl::StrCat("warning: wandb and mlflow get no metrics: ", status.message()));
  }
}

absl::Status Trackers::Start() {
  if (!MayRunPython()) return absl::PermissionDeniedError(kPythonIsNotAllowed);
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  const Descriptor theirs(ends[0]);
  lifeline_ = Descriptor(ends[1]);
  ZEROD_ASSIGN_OR_RETURN(
      process_,
      Subprocess::Start(
          {.argv = PythonCommand({"-m", "zerod.trackers", out_dir_, absl::StrCat(theirs.get())}),
           .environment = {{kVisibleGpusVariable, ""}, {"PYTHONSAFEPATH", "1"}},
           .log = out_dir_ / "logs" / "trackers.log",
           .pipe_stdout = true,
           .own_process_group = true,
           .survives_parent = true,
           .descriptors = {theirs.get()}}));
  listener_ = std::thread([this] {
    for (absl::StatusOr<std::string> line;
         (line = process_->ReadLine(absl::InfiniteDuration())).ok();)
      note_(*line);
    if (const std::optional<ExitStatus> exit = process_->Wait(absl::Seconds(10));
        exit && (exit->code != 0 || exit->signal != 0)) {
      note_("warning: the process for wandb and mlflow " + exit->Describe());
    }
  });
  return absl::OkStatus();
}

void Trackers::Finish() {
  if (!listener_.joinable()) return;
  lifeline_ = Descriptor();
  if (!process_->Wait(absl::Minutes(1))) process_->Signal(SIGKILL);
  listener_.join();
}

}  // namespace zerod
