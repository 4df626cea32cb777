#include "job/prepare/borrowed_checkpoint.h"

#include <algorithm>
#include <string_view>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "core/job_description.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "job/output/run_id.h"
#include "job/prepare/job_differences.h"
#include "rpc/convert.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "storage/checkpoint/layout.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// What decides which state a checkpoint holds.
constexpr std::string_view kFixedKeys[] = {"optimizer.type", "fp16.",       "bf16.",
                                           "fp8.",           "zerod.lora.", "zerod.quantize"};

bool HaveSameArchitecture(const JobSpec& a, const JobSpec& b) {
  if (a.built_in() == nullptr || b.built_in() == nullptr) return a.model_name() == b.model_name();
  const auto shape = [](const BuiltInSpec& model) {
    return std::tie(model.model_config, model.transformers, model.vocab, model.trained_tokens);
  };
  return shape(*a.built_in()) == shape(*b.built_in());
}

absl::Status CopyCheckpoint(const fs::path& from, const fs::path& to) {
  if (IsUrl(to.native())) return CopyFolder(from, to, kManifestFile);
  ZEROD_ASSIGN_OR_RETURN(StagedPath staged, StagedPath::For(to));
  std::error_code error;
  // A checkpoint's files never change.
  fs::copy(from, staged.path(), fs::copy_options::recursive | fs::copy_options::create_hard_links,
           error);
  if (error || !Checkpoint::Open(staged.path()).ok()) {
    ZEROD_RETURN_IF_ERROR(RemoveAll(staged.path()));
    ZEROD_RETURN_IF_ERROR(CopyFolder(from, staged.path()));
  }
  ZEROD_RETURN_IF_ERROR(staged.Publish());
  staged.RemoveAbandoned();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<BorrowedCheckpoint> BorrowedCheckpoint::Open(const fs::path& dir) {
  const auto refuse = [&dir](std::string_view why) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot continue from ", dir.native(), ": ", why));
  };
  absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(dir);
  if (!checkpoint.ok()) return refuse(checkpoint.status().message());
  const CheckpointHeader& header = checkpoint->header();
  absl::StatusOr<JobSpec> job = DescribedJob(header.job, header.config_json);
  if (!job.ok()) return refuse(job.status().message());
  // If it were found damaged later, the job would set it aside and begin at step 1.
  if (const absl::Status intact = checkpoint->Verify(); !intact.ok()) {
    return refuse(intact.message());
  }
  return BorrowedCheckpoint(*std::move(checkpoint), *std::move(job));
}

absl::StatusOr<bool> BorrowedCheckpoint::IsNeededBy(const OutFolder& out) const {
  const EarlierJob& earlier = out.earlier();
  if (earlier.step() > step()) return false;
  if (!earlier.spec) return true;
  if (earlier.step() == step()) {  // From an earlier attempt, perhaps.
    ZEROD_ASSIGN_OR_RETURN(
        const Checkpoint own,
        Checkpoint::Open(earlier.inheritance.checkpoints().kept().rbegin()->path()));
    if (own.header() == checkpoint_.header()) return true;
  }
  return out.Refuse(
      absl::StrCat("it holds a job that did not come from ", checkpoint_.dir().native()));
}

absl::StatusOr<std::vector<std::string>> BorrowedCheckpoint::Changes(const JobSpec& now) const {
  const auto refuse = [this](std::string_view why) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot continue from ", checkpoint_.dir().native(), ": ", why));
  };
  if (now.steps < step()) {
    return refuse(absl::StrCat("it is of step ", step(), ", and this job would end at step ",
                               now.steps, ". Steps count from the first job's start"));
  }
  // Otherwise an adapter would be merged into weights that it was not trained on.
  const bool needs_same_weights =
      ParseConfig(now.config_json, 1).value_or(TrainConfig()).lora.rank > 0;
  if (!HaveSameArchitecture(now, spec_) || (needs_same_weights && !HaveSameModel(now, spec_))) {
    return refuse(absl::StrCat("it is of another model, ", spec_.model_name()));
  }
  std::vector<std::string> changes = JobDifferences(spec_, now);
  for (const std::string& change : changes) {
    const auto begins = [&change](std::string_view key) { return change.starts_with(key); };
    if (std::ranges::any_of(kFixedKeys, begins)) return refuse(change);
  }
  return changes;
}

absl::StatusOr<v1::Inheritance> BorrowedCheckpoint::Lend(const OutFolder& out, const JobSpec& now,
                                                         const fs::path& metrics) const {
  v1::Inheritance inheritance = out.earlier().inheritance;
  if (out.earlier().step() == 0) {
    if (IsFile(metrics) && !IsFile(out.path() / kMetricsFile)) {
      ZEROD_RETURN_IF_ERROR(CopyToNewFile(metrics, out.path() / kMetricsFile));
    }
    const fs::path copy =
        CheckpointRoot(out.checkpoints()).PathOf({absl::StrCat("step-", step()), NewRunId()});
    ZEROD_RETURN_IF_ERROR(CopyCheckpoint(checkpoint_.dir(), copy));
    v1::Checkpoint& kept = *inheritance.mutable_checkpoints()->add_kept();
    kept.set_path(copy.native());
    *kept.mutable_step_state() = ToProto(checkpoint_.header().step_state);
  }
  // A learning rate that was set by hand must not override a new --lr.
  const auto& job = checkpoint_.header().job;
  const bool keeps_journal =
      job.contains(kLrJournalKey) && ConfigDifferences(spec_.config_json, now.config_json).empty();
  inheritance.set_lr_journal(keeps_journal ? job.at(kLrJournalKey) : "");
  return inheritance;
}

}  // namespace zerod
