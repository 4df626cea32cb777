#include "models/hf/export_transformers.h"

#include <optional>

#include "core/status_macros.h"
#include "models/hf/export_adapter.h"
#include "models/hf/folder_layout.h"
#include "models/hf/transformers.h"
#include "storage/files.h"

namespace zerod {

namespace fs = std::filesystem;

absl::StatusOr<std::string> ExportThroughTransformers(
    const BuiltInSpec& job, const std::map<std::string, std::string>& files,
    std::span<const ParameterSpec> trained, const WeightReader& read, Precision precision,
    const ResultFolders& out) {
  const bool merges = !out.model.empty();
  // It is never published.
  ZEROD_ASSIGN_OR_RETURN(const StagedPath scratch,
                         StagedPath::For(merges ? out.model : out.adapter / kAdapterWeightsFile));
  const fs::path& work = scratch.path();
  ZEROD_ASSIGN_OR_RETURN(std::string hash,
                         ExportTensors(trained, read, Precision::kFp32, work / "trained"));
  ZEROD_RETURN_IF_ERROR(WriteModelFiles(files, work / "files"));
  std::optional<StagedPath> model;
  if (merges) {
    ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StageModelFolder(out.model));
    model.emplace(std::move(staged));
  }
  ZEROD_RETURN_IF_ERROR(
      Transformers(work, job.trust_remote_code)
          .Call("export", {{"recipe", RecipeOf(job, work / "files", precision, /*resumes=*/true)},
                           {"trained", work / "trained"},
                           {"precision", PrecisionName(precision)},
                           {"model_out", merges ? model->path().native() : ""},
                           {"adapter_out", work / kAdapterDir}})
          .status());
  const auto move_adapter = [&](const fs::path& dir) -> absl::Status {
    if (job.peft_config.empty()) return absl::OkStatus();
    ZEROD_RETURN_IF_ERROR(CreateDirectories(dir));
    ZEROD_RETURN_IF_ERROR(FileSystem::Real().Rename(work / kAdapterDir / kAdapterWeightsFile,
                                                    dir / kAdapterWeightsFile));
    return CompleteAdapter(job.peft_config, files, dir);
  };
  // `zerod export` has it inside the model's folder.
  const bool is_inside = merges && out.adapter == out.model / kAdapterDir;
  ZEROD_RETURN_IF_ERROR(move_adapter(is_inside ? model->path() / kAdapterDir : out.adapter));
  if (merges) {
    ZEROD_RETURN_IF_ERROR(WriteModelFiles(WithoutConfig(files), model->path()));
    ZEROD_RETURN_IF_ERROR(model->Publish());
  }
  scratch.RemoveAbandoned();
  return hash;
}

}  // namespace zerod
