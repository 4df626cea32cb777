#include "worker/models/folder/export_checkpoint.h"

#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/checkpoint/layout.h"
#include "storage/files.h"
#include "worker/models/folder/folder_layout.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

absl::Status CannotExport(const Checkpoint& checkpoint, std::string_view why) {
  return absl::InvalidArgumentError(
      absl::StrCat("cannot export ", checkpoint.dir().string(), ": ", why));
}

absl::Status CheckParameters(const Checkpoint& checkpoint, const ModelSpec& spec) {
  std::set<const CheckpointTensor*> exported;
  for (const ParameterSpec& parameter : ListParameters(spec)) {
    const CheckpointTensor* tensor = checkpoint.Find(parameter.name);
    if (tensor == nullptr || tensor->shape != parameter.shape) {
      return CannotExport(
          checkpoint, absl::StrCat("it has no ", parameter.name, " of shape [",
                                   absl::StrJoin(parameter.shape, ", "), "], as its model needs"));
    }
    exported.insert(tensor);
  }
  for (const CheckpointTensor& tensor : checkpoint.header().tensors) {
    if (tensor.kind != CheckpointTensor::Kind::kBuffer && !exported.contains(&tensor)) {
      return CannotExport(checkpoint, absl::StrCat("its model has no place for ", tensor.name));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ExportedCheckpoint> ExportOne(const Checkpoint& checkpoint,
                                             const ExportOptions& options) {
  const auto config = checkpoint.header().job.find(kModelConfigKey);
  if (config == checkpoint.header().job.end()) {
    return CannotExport(checkpoint,
                        "it has no Hugging Face config, since a program saved it with a model of "
                        "its own. Load it in that program");
  }
  const absl::StatusOr<ModelSpec> spec = ParseModelSpec(config->second);
  if (!spec.ok()) return CannotExport(checkpoint, spec.status().message());
  ZEROD_RETURN_IF_ERROR(CheckParameters(checkpoint, *spec));
  ZEROD_ASSIGN_OR_RETURN(auto files, checkpoint.ReadModelFiles());
  files[std::string(kConfigFile)] = config->second;

  const WeightReader read = [&](const std::string& name, int64_t offset, std::span<float> out) {
    if (options.cancelled()) return absl::CancelledError("the export was stopped");
    return checkpoint.ReadFloats(name, kValueSlot, offset, out);
  };
  ZEROD_ASSIGN_OR_RETURN(std::string hash, ExportModel(*spec, read, files, options.precision,
                                                       options.out, options.max_file_bytes));
  if (!files.contains("tokenizer.json") && !files.contains("tokenizer.model") &&
      !files.contains("vocab.json")) {
    options.warn(
        absl::StrCat(checkpoint.dir().string(), " has no tokenizer, so the export has none"));
  }
  return ExportedCheckpoint{checkpoint.dir(), checkpoint.header().step_state.step, std::move(hash)};
}

}  // namespace

absl::StatusOr<ExportedCheckpoint> ExportCheckpoint(const ExportOptions& options) {
  if (options.source.empty() || options.out.empty()) {
    return absl::InvalidArgumentError("the path of the checkpoint or of --out is empty");
  }
  FileSystem& system = FileSystem::Real();
  if (!IsDirectory(options.source) || IsCheckpointFolder(options.source, system)) {
    ZEROD_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(options.source));
    return ExportOne(checkpoint, options);
  }
  const fs::path of_run = options.source / "checkpoints";
  const bool is_run = IsDirectory(of_run) && !IsCheckpointFolder(of_run, system);
  const CheckpointRoot root(is_run ? of_run : options.source);
  ZEROD_ASSIGN_OR_RETURN(const std::vector<CheckpointRoot::Entry> entries, root.Candidates());
  for (const auto& [tag, checkpoint] : entries) {
    absl::StatusOr<ExportedCheckpoint> result =
        checkpoint.ok() ? ExportOne(*checkpoint, options) : checkpoint.status();
    if (!absl::IsDataLoss(result.status())) return result;
    options.warn(absl::StrCat("passing over checkpoint ", tag, ": ", result.status().message()));
  }
  return absl::NotFoundError(
      absl::StrCat(root.dir().string(), " has no ", entries.empty() ? "" : "good ", "checkpoint"));
}

}  // namespace zerod
