#include "job/prepare/script_job.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "host/host.h"
#include "job/output/run_id.h"
#include "job/prepare/job_gpus.h"
#include "storage/files.h"

namespace zerod {

absl::Status CheckScriptExists(const ScriptSpec& script) {
  if (script.is_module() || IsFile(std::filesystem::path(script.directory) / script.name())) {
    return absl::OkStatus();
  }
  return absl::NotFoundError(
      absl::StrCat("there is no script ", script.name(),
                   script.name().starts_with('/') ? "" : " in " + script.directory));
}

absl::StatusOr<PreparedJob> BeginScriptJob(const ScriptSpec& script, const TrainOptions& options,
                                           OutFolder& out, Observer& observer) {
  const int cores = InspectHost().cores;
  const int gpus = static_cast<int>(options.gpus.gpus.size());
  PreparedJob job;
  JobSpec& spec = job.spec;
  spec = {.workload = script,
          .config_json = "{}",
          .out_dir = out.path(),
          .checkpoint_seconds = 0,
          .run_id = NewRunId()};
  spec.workers = spec.min_workers = options.workers.value_or(gpus > 0 ? gpus : std::min(cores, 2));
  spec.device = gpus > 0 ? "cuda" : "cpu";
  const int sharers = std::min(options.workers_on_host.value_or(spec.workers), spec.workers);
  spec.threads = options.threads.value_or(std::max(cores / sharers, 1));
  job.plan = absl::StrCat("Running ", script.name(), ": ",
                          DescribeWorkers(options, spec.workers, spec.threads));
  ZEROD_RETURN_IF_ERROR(out.OpenReport().status());
  ZEROD_RETURN_IF_ERROR(out.Begin(spec, observer));
  return job;
}

}  // namespace zerod
