#include "models/hf/export_checkpoint.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <set>
#include <utility>
#include <variant>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/job_description.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "models/hf/added_tokens.h"
#include "models/hf/base_weights.h"
#include "models/hf/export_adapter.h"
#include "models/hf/export_transformers.h"
#include "models/hf/folder_layout.h"
#include "models/hf/job_files.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/checkpoint/layout.h"
#include "storage/files.h"
#include "storage/objects/cache.h"
#include "storage/objects/object_store.h"
#include "storage/safetensors.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

absl::Status CannotExport(const Checkpoint& checkpoint, std::string_view why) {
  return absl::InvalidArgumentError(
      absl::StrCat("cannot export ", checkpoint.dir().string(), ": ", why));
}

WeightReader ValuesOf(const Checkpoint& checkpoint, const ExportOptions& options) {
  return [&](const std::string& name, int64_t offset, std::span<float> out) {
    if (options.cancelled()) return absl::CancelledError("the export was stopped");
    return checkpoint.ReadFloats(name, kValueSlot, offset, out);
  };
}

// With no layers if the job had no LoRA.
absl::StatusOr<Adapter> FindAdapter(const Checkpoint& checkpoint, const ModelSpec& spec,
                                    const WeightReader& read) {
  const auto is_factor = [](const auto& tensor) { return tensor.name.ends_with(".lora_A.weight"); };
  if (std::ranges::none_of(checkpoint.header().tensors, is_factor)) return Adapter();
  const absl::StatusOr<TrainConfig> config = ParseConfig(checkpoint.header().config_json, 1);
  if (!config.ok()) return CannotExport(checkpoint, config.status().message());
  return Adapter::Of(spec, config->lora, read);
}

// `read` is from ReadBase(), for a built-in model. FailedPrecondition unless the folder may be
// read, and has the weights that the job began with.
absl::Status RequireBase(const BuiltInSpec& job, const ModelSpec& stored, const WeightReader& read,
                         const ExportOptions& options) {
  if (!options.may_read(job.model_dir)) {
    return absl::FailedPreconditionError(absl::StrCat(job.model_dir, " may not be read"));
  }
  if (!job.weights_digest || CheckBase(job, stored, read).ok()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the base model is no longer in ", job.model_dir));
}

absl::Status LacksBase(const Checkpoint& checkpoint, const absl::Status& why) {
  return CannotExport(checkpoint, absl::StrCat("it has only the adapter, and ", why.message()));
}

// The base in the model's folder. A checkpoint has none, or has it as training held it, `rounded`.
// FailedPrecondition if it is not to be had.
absl::StatusOr<WeightReader> OriginalBase(const BuiltInSpec& job, const WeightReader& rounded,
                                          const ExportOptions& options) {
  const ModelSpec stored = ParseModelSpec(job.model_config).value();  // It has been parsed before.
  WeightReader base = options.may_read(job.model_dir) ? ReadBase(job, stored) : nullptr;
  ZEROD_RETURN_IF_ERROR(RequireBase(job, stored, base, options));
  if (job.weights_digest) return base;
  // Release 0.1 stored no digest.
  return WeightReader([base, rounded, dir = job.model_dir](const std::string& name, int64_t offset,
                                                           std::span<float> out) -> absl::Status {
    std::vector<float> saved(out.size());
    ZEROD_RETURN_IF_ERROR(rounded(name, offset, saved));
    const auto rounds_to = [](float exact, float half) {
      return std::abs(exact - half) <= std::abs(exact) * 0x1p-8F + 0x1p-25F;
    };
    if (base(name, offset, out).ok() && std::ranges::equal(out, saved, rounds_to)) {
      return absl::OkStatus();
    }
    return absl::FailedPreconditionError(absl::StrCat("the base model is no longer in ", dir));
  });
}

absl::StatusOr<std::string> ExportMerged(const Checkpoint& checkpoint, const BuiltInSpec& job,
                                         const ModelSpec& spec, const Adapter& adapter,
                                         const std::map<std::string, std::string>& files,
                                         const ExportOptions& options) {
  const auto write = [&](const WeightReader& base) {
    return ExportModel(spec, MergeAdapter(spec, adapter, base), files, options.precision,
                       options.out, options.max_file_bytes);
  };
  // FindAdapter() has parsed it before.
  if (job.RereadsItsBase(ParseConfig(checkpoint.header().config_json, 1).value())) {
    const absl::StatusOr<WeightReader> base = OriginalBase(job, adapter.read, options);
    absl::StatusOr<std::string> hash = base.ok() ? write(*base) : base.status();
    if (!absl::IsFailedPrecondition(hash.status())) return hash;
    if (job.omits_base) return LacksBase(checkpoint, hash.status());
    options.warn(
        absl::StrCat(hash.status().message(),
                     ", so the adapter is merged into the checkpoint's 16-bit copy of it"));
  }
  return write(adapter.read);
}

absl::Status CheckParameters(const Checkpoint& checkpoint, const ModelSpec& spec,
                             const Adapter& adapter, bool omits_base) {
  std::vector<ParameterSpec> parameters = adapter.parameters;
  if (!omits_base) std::ranges::copy(ListParameters(spec), std::back_inserter(parameters));
  std::set<const CheckpointTensor*> exported;
  for (const ParameterSpec& parameter : parameters) {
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

std::vector<ParameterSpec> ListFloats(const Checkpoint& checkpoint) {
  std::vector<ParameterSpec> tensors;
  for (const CheckpointTensor& tensor : checkpoint.header().tensors) {
    const auto value = tensor.slots.find(kValueSlot);
    if (value != tensor.slots.end() && IsFloatDtype(value->second))
      tensors.push_back({tensor.name, tensor.shape});
  }
  return tensors;
}

absl::StatusOr<ExportedCheckpoint> ExportOne(const Checkpoint& checkpoint,
                                             const ExportOptions& options) {
  WorkloadSpec workload = DescribedWorkload(checkpoint.header().job);
  auto* job = std::get_if<BuiltInSpec>(&workload);
  const WeightReader read = ValuesOf(checkpoint, options);
  ExportedCheckpoint result{checkpoint.dir(), checkpoint.header().step_state.step};
  if (job == nullptr) {  // A rank program has registered the model.
    ZEROD_ASSIGN_OR_RETURN(result.weights_hash, ExportTensors(ListFloats(checkpoint), read,
                                                              options.precision, options.out));
    return result;
  }
  if (job->model_config.empty()) {
    return CannotExport(checkpoint,
                        "it has no Hugging Face config, since a program saved it with a model of "
                        "its own. Load it in that program");
  }
  if (job->omits_base && IsUrl(job->model_dir) && options.may_read(job->model_dir)) {
    ZEROD_RETURN_IF_ERROR(DownloadIfThere(job->model_dir, {.wanted = IsOfModelFolder}));
    job->model_dir = LocalPath(job->model_dir);
  }
  ZEROD_ASSIGN_OR_RETURN(auto files, checkpoint.ReadModelFiles());
  files = WithJobsChatSettings(std::move(files), *job);
  files[std::string(kConfigFile)] = job->model_config;
  if (job->transformers) {
    if (job->trust_remote_code && !options.trust_remote_code) {
      return CannotExport(checkpoint,
                          "it has code of the model's own. To run that, add --trust-remote-code");
    }
    if (job->omits_base) {
      const absl::Status base = RequireBase(*job, {}, nullptr, options);
      if (!base.ok()) return LacksBase(checkpoint, base);
    }
    if (!job->peft_config.empty()) result.adapter = options.out / kAdapterDir;
    ZEROD_ASSIGN_OR_RETURN(
        result.weights_hash,
        ExportThroughTransformers(*job, files, ListFloats(checkpoint), read, options.precision,
                                  {options.out, result.adapter}));
    return result;
  }

  const absl::StatusOr<ModelSpec> stored = ParseModelSpec(job->model_config);
  if (!stored.ok()) return CannotExport(checkpoint, stored.status().message());
  const ModelSpec spec = WithJobsTokens(*stored, *job);
  ZEROD_ASSIGN_OR_RETURN(const Adapter adapter, FindAdapter(checkpoint, spec, read));
  ZEROD_RETURN_IF_ERROR(CheckParameters(checkpoint, spec, adapter, job->omits_base));
  if (adapter.layers.empty()) {
    ZEROD_ASSIGN_OR_RETURN(result.weights_hash, ExportModel(spec, read, files, options.precision,
                                                            options.out, options.max_file_bytes));
  } else {
    ZEROD_ASSIGN_OR_RETURN(result.weights_hash,
                           ExportMerged(checkpoint, *job, spec, adapter, files, options));
    result.adapter = options.out / kAdapterDir;
    const std::string base = job->from_scratch ? "" : job->model_dir;
    ZEROD_RETURN_IF_ERROR(ExportAdapter(spec, adapter, base, files, result.adapter).status());
  }
  if (std::ranges::none_of(files, [](const auto& file) { return HasTokenizer({file.first}); })) {
    options.warn(
        absl::StrCat(checkpoint.dir().string(), " has no tokenizer, so the export has none"));
  }
  return result;
}

absl::StatusOr<ExportedCheckpoint> ExportToFolder(const ExportOptions& options) {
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

// A store cannot swap two folders, so files of an earlier model would stay among the new ones.
absl::Status CheckReplacesAll(const fs::path& url) {
  ZEROD_ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> objects, ListObjectsAt(url));
  for (const ObjectStore::Object& object : objects) {
    if (IsFile(LocalPath(object.path))) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(object.path.native(), " is no part of this export. Choose another --out"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExportedCheckpoint> ExportCheckpoint(const ExportOptions& options) {
  if (options.source.empty() || options.out.empty()) {
    return absl::InvalidArgumentError("the path of the checkpoint or of --out is empty");
  }
  if (IsUrl(options.source.native())) ZEROD_RETURN_IF_ERROR(CheckUrl(options.source.native()));
  if (!IsUrl(options.out.native())) return ExportToFolder(options);
  ZEROD_RETURN_IF_ERROR(CheckUrl(options.out.native()));
  ZEROD_RETURN_IF_ERROR(ListObjects(options.out).status());  // Before the work.
  ExportOptions local = options;
  local.out = LocalPath(options.out);
  ZEROD_ASSIGN_OR_RETURN(ExportedCheckpoint result, ExportToFolder(local));
  const absl::Cleanup forget = [&local] { RemoveAll(local.out).IgnoreError(); };
  ZEROD_RETURN_IF_ERROR(CheckReplacesAll(options.out));
  ZEROD_RETURN_IF_ERROR(Upload(options.out));
  result.adapter = WithUrls(result.adapter.native());
  return result;
}

}  // namespace zerod
