#include "job/prepare/job_weights.h"

#include <algorithm>
#include <functional>
#include <future>
#include <iterator>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"
#include "host/host.h"
#include "job/prepare/job_differences.h"
#include "models/hf/base_weights.h"
#include "models/hf/folder_layout.h"
#include "models/hf/model_folder.h"
#include "storage/checkpoint/checkpoint.h"
#include "storage/checkpoint/layout.h"
#include "storage/files.h"
#include "storage/hasher.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

using SmallFiles = std::map<std::string, std::string>;

// Of the config and the start of each weight. It is all that jobs of release 0.1 know a model by.
absl::StatusOr<std::string> FingerprintModel(const std::string& config, const ModelSpec& spec,
                                             const WeightReader& read) {
  absl::crc32c_t sum = absl::ComputeCrc32c(config);
  if (read) {
    for (const ParameterSpec& parameter : ListParameters(spec)) {
      std::vector<float> start(std::min<int64_t>(parameter.numel(), 1024));
      ZEROD_RETURN_IF_ERROR(read(parameter.name, 0, start));
      sum = absl::ExtendCrc32c(sum, AsBytes(std::span(start)));
    }
  }
  return absl::StrFormat("%08x", static_cast<uint32_t>(sum));
}

absl::StatusOr<std::string> DigestInParallel(const BuiltInSpec& job, const ModelSpec& spec,
                                             const WeightReader& read) {
  const int threads = std::min(InspectHost().cores, 8);
  std::vector<std::future<absl::StatusOr<uint64_t>>> parts(threads);
  for (int i = 0; i < threads; ++i) {
    parts[i] =
        std::async(std::launch::async, [&, i] { return DigestBase(job, spec, read, i, threads); });
  }
  uint64_t sum = 0;
  for (auto& part : parts) {
    ZEROD_ASSIGN_OR_RETURN(const uint64_t term, part.get());
    sum += term;
  }
  return absl::StrCat(sum);
}

// A model of the same shape takes the adapter too, and would give nonsense.
absl::Status CheckIsItsBase(const PeftAdapter& adapter, const FoundModel& model, BuiltInSpec job,
                            Observer& observer) {
  std::error_code missing;
  if (adapter.base.empty() || adapter.dir == model.dir ||
      fs::equivalent(adapter.base, model.dir, missing)) {
    return absl::OkStatus();
  }
  if (!ListWeightFiles(adapter.base).ok()) {  // Then only its name tells.
    const auto last = [](const fs::path& name) {
      return (name.has_filename() ? name : name.parent_path()).filename();
    };
    if (!absl::EqualsIgnoreCase(last(adapter.base).native(), last(model.base.name).native())) {
      observer.Note(absl::StrCat("warning: the adapter names ", adapter.base,
                                 " as its base, and is applied to ", model.base.name));
    }
    return absl::OkStatus();
  }
  job.model_dir = adapter.base;
  const WeightReader read = job.transformers ? nullptr : ReadBase(job, model.stored);
  if (DigestInParallel(job, model.stored, read).value_or("") == job.weights_digest)
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the adapter in ", adapter.dir.native(), " is for another base model: ", adapter.base,
      " has other weights than ", model.base.name,
      ". If that is meant, change base_model_name_or_path in its ", kAdapterConfigFile));
}

// Returns a digest of the copy.
absl::StatusOr<std::string> CopyAdapter(const PeftAdapter& adapter, const fs::path& dir) {
  ZEROD_RETURN_IF_ERROR(WriteFileAtomically(dir / kAdapterConfigFile, adapter.config));
  ZEROD_ASSIGN_OR_RETURN(const File from, File::Open(adapter.dir / kAdapterWeightsFile));
  ZEROD_ASSIGN_OR_RETURN(File to, File::Create(dir / kAdapterWeightsFile));
  Hasher hasher;
  ZEROD_RETURN_IF_ERROR(from.ReadPieces(0, from.size(), [&](std::string_view piece) {
    hasher.Add(piece);
    return to.Append(piece);
  }));
  ZEROD_RETURN_IF_ERROR(to.Sync());
  return hasher.Hex();
}

// The checkpoints have copies too, for when state/ is lost.
absl::Status TakeEarlierFiles(const OutFolder& out, FoundModel& model, Observer& observer) {
  fs::path own = out.model_files();
  if (const auto& kept = out.earlier().inheritance.checkpoints().kept();
      !IsFile(own / kConfigFile) && !kept.empty()) {
    own = fs::path(kept.rbegin()->path()) / kModelFilesDir;
    const absl::StatusOr<Checkpoint> newest = Checkpoint::Open(own.parent_path());
    if (!newest.ok() || !newest->ReadModelFiles().ok()) return absl::OkStatus();
  }
  ZEROD_ASSIGN_OR_RETURN(SmallFiles files, ReadModelFiles(own));
  std::vector<std::pair<std::string, std::string>> unshared;
  std::ranges::set_symmetric_difference(files, model.files, std::back_inserter(unshared));
  std::set<std::string> names;
  for (const auto& [name, content] : unshared) names.insert(name);
  if (names.empty() || names.contains(std::string(kConfigFile))) return absl::OkStatus();
  observer.Note(absl::StrCat(absl::StrJoin(names, ", "), " in ", model.dir.native(),
                             " changed after the job began. It keeps the files that it began with; "
                             "to use the new ones, choose another --out"));
  model.files = std::move(files);
  model.files_dir = own;
  return absl::OkStatus();
}

}  // namespace

absl::Status FixModel(const TrainOptions& options, const OutFolder& out, FoundModel& model,
                      JobSpec& job, Observer& observer) {
  auto& workload = std::get<BuiltInSpec>(job.workload);
  workload.model_dir = model.dir;
  workload.model_config = model.files[std::string(kConfigFile)];
  workload.from_scratch = options.from_scratch;
  workload.own_files = out.model_files();
  workload.revision = options.revision;
  workload.transformers = model.spec.outline != nullptr;
  workload.trust_remote_code = workload.transformers && options.trust_remote_code;
  workload.trained_tokens = model.spec.trained_tokens;
  if (model.spec.vocab != model.stored.vocab) workload.vocab = static_cast<int>(model.spec.vocab);
  WeightReader read;
  if (!options.from_scratch) {
    ZEROD_RETURN_IF_ERROR(model.base.Locate(model.dir, /*with_weights=*/true, observer).status());
    if (workload.transformers) {
      ZEROD_ASSIGN_OR_RETURN(workload.weights_precision, ReadMainPrecision(model.dir));
    } else {
      ZEROD_ASSIGN_OR_RETURN(const ModelWeights weights,
                             ModelWeights::Open(model.dir, model.stored));
      read = std::bind_front(&ModelWeights::Read, weights);
      workload.weights_precision = weights.precision();
    }
    observer.Doing("Reading the weights");
    ZEROD_ASSIGN_OR_RETURN(workload.weights_digest, DigestInParallel(workload, model.stored, read));
    observer.Doing("");
  }
  if (model.adapter) {
    ZEROD_RETURN_IF_ERROR(CheckIsItsBase(*model.adapter, model, workload, observer));
    ZEROD_ASSIGN_OR_RETURN(workload.adapter_digest,
                           CopyAdapter(*model.adapter, out.new_model_files() / kAdapterDir));
  }
  ZEROD_ASSIGN_OR_RETURN(
      job.model_fingerprint,
      FingerprintModel(workload.model_config + absl::StrJoin(options.add_tokens, ","), model.stored,
                       read));
  const std::optional<JobSpec>& earlier = out.earlier().spec;
  if (!earlier || !HaveSameModel(*earlier, job)) return absl::OkStatus();
  return TakeEarlierFiles(out, model, observer);
}

absl::Status CopyModelFiles(const FoundModel& model, const OutFolder& out) {
  ZEROD_ASSIGN_OR_RETURN(const SmallFiles now, ReadModelFiles(model.files_dir));
  if (now != model.files) {
    return absl::AbortedError(absl::StrCat(model.files_dir.native(),
                                           " changed while the job was being prepared. Try again"));
  }
  return WriteModelFiles(model.files, out.new_model_files());
}

}  // namespace zerod
