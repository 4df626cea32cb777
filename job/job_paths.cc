#include "job/job_paths.h"

#include <string>

#include "core/config/config.h"
#include "core/status_macros.h"
#include "job/output/event_log.h"

namespace zerod {

absl::Status CheckJobPaths(const JobSpec& job, const Roots& roots) {
  if (!roots.limited()) return absl::OkStatus();
  if (const BuiltInSpec* inputs = job.built_in()) {
    for (const std::string& path :
         {inputs->model_dir, inputs->files_dir(), inputs->token_cache, inputs->eval_cache}) {
      if (!path.empty()) ZEROD_RETURN_IF_ERROR(roots.CheckTree(path, Roots::Access::kRead));
    }
  }
  for (const std::string& path : {job.out_dir, job.trace_file}) {
    if (!path.empty()) ZEROD_RETURN_IF_ERROR(roots.CheckTree(path, Roots::Access::kWrite));
  }
  ZEROD_ASSIGN_OR_RETURN(const TrainConfig config, ParseConfig(job.config_json, 1));
  for (const std::string& folder : {config.zero.optimizer_path, config.zero.param_path}) {
    if (!folder.empty()) ZEROD_RETURN_IF_ERROR(roots.Find(folder, Roots::Access::kWrite).status());
  }
  if (!config.tensorboard.enabled) return absl::OkStatus();
  return roots.CheckTree(TensorBoardDir(config.tensorboard, job.out_dir), Roots::Access::kWrite);
}

}  // namespace zerod
