#include "worker/rank/trainer/token_workload.h"

#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/config/flat_json.h"
#include "core/status_macros.h"
#include "engine/check.h"
#include "engine/comm/communicator.h"
#include "models/hf/base_weights.h"
#include "models/hf/folder_layout.h"
#include "models/hf/job_files.h"

namespace zerod {
namespace {

const BuiltInSpec& RequireBuiltIn(const JobSpec& job) {
  ZEROD_REQUIRE(job.built_in() != nullptr,
                "this rank program runs only the built-in models, and the job's is ",
                job.model_name());
  return *job.built_in();
}

}  // namespace

TokenWorkload::TokenWorkload(Job& job)
    : job_(job),
      inputs_(RequireBuiltIn(job.spec())),
      config_(ValueOrThrow(ParseConfig(job.config(), job.world().size()))),
      data_(ValueOrThrow(TokenCache::Open(inputs_.token_cache))) {
  if (inputs_.omits_base) authority().OmitBase();
  if (!inputs_.eval_cache.empty()) held_out_ = ValueOrThrow(TokenCache::Open(inputs_.eval_cache));
}

std::string TokenWorkload::EngineConfig() const {
  if (!job_.spec().only_evaluates) return job_.config();
  FlatJson values = ValueOrThrow(FlattenJson(job_.config()));
  std::erase_if(values, [](const auto& entry) {
    return IsUnder(entry.first, "optimizer") || IsUnder(entry.first, "scheduler");
  });
  return WriteJson(values);
}

std::shared_ptr<StepAuthority> TokenWorkload::EngineCoordinator() const {
  return job_.spec().only_evaluates ? nullptr : job_.coordinator();
}

void TokenWorkload::RequireSameWeights(const ModelSpec& stored, const WeightReader& read) {
  if (!inputs_.weights_digest || (engine().steps() > 0 && !inputs_.RereadsItsBase(config_))) return;
  const World& world = job_.world();
  const uint64_t part = ValueOrThrow(DigestBase(inputs_, stored, read, world.rank(), world.size()));
  uint64_t sum = 0;
  for (const std::string& term :
       world.communicator().GatherStrings("check the weights", absl::StrCat(part))) {
    sum += std::stoull(term);
  }
  if (absl::StrCat(sum) != *inputs_.weights_digest) ThrowIfError(WeightsAreGone(inputs_));
}

ResultFolders TokenWorkload::FoldersOfResult() const {
  const std::filesystem::path out = job_.out_dir();
  return {inputs_.no_merge ? "" : out / "model", out / kAdapterDir};
}

absl::StatusOr<std::map<std::string, std::string>> TokenWorkload::FilesOfResult() const {
  ZEROD_ASSIGN_OR_RETURN(auto files, ReadModelFiles(inputs_.files_dir()));
  return WithJobsChatSettings(std::move(files), inputs_);
}

}  // namespace zerod
