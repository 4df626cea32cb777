#include "job/prepare/job_model.h"

#include <algorithm>
#include <functional>
#include <future>
#include <iterator>
#include <set>
#include <utility>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "core/status_macros.h"
#include "host/host.h"
#include "job/prepare/job_differences.h"
#include "models/hf/folder_layout.h"
#include "models/hf/hub.h"
#include "models/hf/model_folder.h"
#include "models/hf/weights_digest.h"
#include "storage/checkpoint/layout.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

using SmallFiles = std::map<std::string, std::string>;

// If --model is a hub id and `known` a snapshot of it, that commit stands in for --revision.
absl::StatusOr<fs::path> LocateLike(const TrainOptions& options, const fs::path& known,
                                    bool with_weights, Observer& observer) {
  HubOptions hub{.revision = options.revision};
  if (const std::optional<HubSnapshot> snapshot = HubSnapshot::At(known);
      snapshot && snapshot->id == options.model && !IsDirectory(options.model)) {
    hub.revision = snapshot->commit;
  }
  hub.wait = [&observer](std::string_view why, absl::Duration length) {
    const std::string line = absl::StrCat("Retrying in ", absl::FormatDuration(length), ": ", why);
    observer.Doing(line);
    if (length >= absl::Seconds(10)) observer.Note(line);
    absl::SleepFor(length);
    return true;
  };
  const auto show = [&observer](std::string_view file, int64_t done, int64_t total) {
    if (done > 0) observer.Downloading(file, done, total);  // Else it may be in the cache.
    return true;
  };
  absl::StatusOr<fs::path> dir = LocateModel(options.model, with_weights, show, hub);
  observer.Doing("");
  return dir;
}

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

absl::StatusOr<std::string> DigestInParallel(const ModelSpec& spec, const WeightReader& read) {
  const int threads = std::min(InspectHost().cores, 8);
  std::vector<std::future<absl::StatusOr<uint64_t>>> parts(threads);
  for (int i = 0; i < threads; ++i) {
    parts[i] =
        std::async(std::launch::async, [&, i] { return DigestWeights(spec, read, i, threads); });
  }
  uint64_t sum = 0;
  for (auto& part : parts) {
    ZEROD_ASSIGN_OR_RETURN(const uint64_t term, part.get());
    sum += term;
  }
  return absl::StrCat(sum);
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

absl::StatusOr<FoundModel> FindJobModel(const TrainOptions& options,
                                        const std::optional<JobSpec>& earlier, Observer& observer) {
  const BuiltInSpec* before = earlier ? earlier->built_in() : nullptr;
  const bool same_revision =
      before != nullptr && before->revision.value_or("main") == options.revision.value_or("main");
  FoundModel model;
  ZEROD_ASSIGN_OR_RETURN(model.dir, LocateLike(options, same_revision ? before->model_dir : "",
                                               /*with_weights=*/false, observer));
  if (!options.from_scratch && IsFile(model.dir / kAdapterConfigFile)) {
    return AdapterIsRefused(options.model);
  }
  model.files_dir = model.dir;
  ZEROD_ASSIGN_OR_RETURN(model.files, ReadModelFiles(model.dir));
  ZEROD_ASSIGN_OR_RETURN(model.spec, ReadModelSpec(model.dir));
  // Those of a hub's model may not be here yet, and the plan then errs on the safe side.
  if (const auto weights = ModelWeights::Open(model.dir, model.spec); weights.ok()) {
    model.spec.has_16_bit_weights =
        !options.from_scratch &&
        weights->precision().value_or(Precision::kFp32) != Precision::kFp32;
  }
  return model;
}

absl::Status FixModel(const TrainOptions& options, const OutFolder& out, FoundModel& model,
                      JobSpec& job, Observer& observer) {
  auto& workload = std::get<BuiltInSpec>(job.workload);
  workload.model_dir = model.dir;
  workload.model_config = model.files[std::string(kConfigFile)];
  workload.from_scratch = options.from_scratch;
  workload.own_files = out.model_files();
  workload.revision = options.revision;
  WeightReader read;
  if (!options.from_scratch) {
    ZEROD_RETURN_IF_ERROR(LocateLike(options, model.dir, /*with_weights=*/true, observer).status());
    ZEROD_ASSIGN_OR_RETURN(const ModelWeights weights, ModelWeights::Open(model.dir, model.spec));
    read = std::bind_front(&ModelWeights::Read, weights);
    workload.weights_precision = weights.precision();
    observer.Doing("Reading the weights");
    ZEROD_ASSIGN_OR_RETURN(workload.weights_digest, DigestInParallel(model.spec, read));
    observer.Doing("");
  }
  ZEROD_ASSIGN_OR_RETURN(job.model_fingerprint,
                         FingerprintModel(workload.model_config, model.spec, read));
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
  for (const auto& [name, content] : model.files) {
    ZEROD_RETURN_IF_ERROR(WriteFileAtomically(out.new_model_files() / name, content));
  }
  return absl::OkStatus();
}

}  // namespace zerod
