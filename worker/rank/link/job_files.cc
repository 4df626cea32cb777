#include "worker/rank/link/job_files.h"

#include <filesystem>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "host/sandbox/roots.h"
#include "job/job_paths.h"
#include "job/output/run_id.h"
#include "models/hf/folder_layout.h"
#include "models/hf/hub.h"
#include "rpc/conventions.h"
#include "storage/objects/cache.h"

namespace zerod {
namespace {

// What is missing is left to the caller.
absl::Status DownloadInputs(BuiltInSpec& inputs, bool with_weights, bool shares_no_folder) {
  for (std::string* path : inputs.paths()) {
    if (path != &inputs.model_dir) {
      ZEROD_RETURN_IF_ERROR(DownloadIfThere(*path));
    } else if (with_weights) {
      ZEROD_RETURN_IF_ERROR(DownloadIfThere(*path, {.wanted = IsOfModelFolder}));
    }
    *path = LocalPath(*path);
  }
  const std::filesystem::path model = inputs.model_dir;
  const std::optional<HubSnapshot> snapshot = HubSnapshot::At(model);
  if (!snapshot || !with_weights || !shares_no_folder) return absl::OkStatus();
  const HubOptions same{.revision = snapshot->commit,
                        .cache = model.parent_path().parent_path().parent_path()};
  return LocateModel(
             snapshot->id, /*with_weights=*/true, [](auto...) { return true; }, same)
      .status();
}

}  // namespace

absl::Status ReachJobFiles(RankAssignment& assignment) {
  JobSpec& job = assignment.job;
  const Roots roots = Roots::FromEnvironment();
  if (const absl::Status status = CheckJobPaths(job, roots); !status.ok())
    return absl::PermissionDeniedError(status.message());
  // While this job had no ranks, another may have replaced its rows and its model's files.
  if (job.run_id && (IsUrl(job.out_dir) || ReadRunId(job.out_dir))) {
    absl::Status own = CheckRunId(job.out_dir, *job.run_id);
    if (!own.ok())
      return absl::IsFailedPrecondition(own) ? absl::InvalidArgumentError(own.message()) : own;
  }
  if (auto* inputs = std::get_if<BuiltInSpec>(&job.workload)) {
    ZEROD_ASSIGN_OR_RETURN(const TrainConfig config, ParseConfig(job.config_json, 1));
    const bool reads_weights =
        assignment.resumes() ? inputs->RereadsItsBase(config) : !inputs->from_scratch;
    ZEROD_RETURN_IF_ERROR(DownloadInputs(*inputs, reads_weights, IsUrl(job.out_dir)));
    for (const std::string& path :
         {inputs->token_cache, inputs->files_dir(), reads_weights ? inputs->model_dir : ""}) {
      if (!roots.limited() || path.empty() || IsFile(path) || IsDirectory(path)) continue;
      return absl::PermissionDeniedError(absl::StrCat(WithUrls(path), kNotOnHost));
    }
  }
  if (!IsUrl(job.out_dir)) return absl::OkStatus();
  job.out_dir = LocalPath(job.out_dir);
  return CreateDirectories(std::filesystem::path(job.out_dir) / "state");
}

}  // namespace zerod
