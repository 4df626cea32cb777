#include "job/prepare/out_needs.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdint>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "job/plan/memory_estimate.h"
#include "models/spec/lora_layout.h"
#include "storage/checkpoint/layout.h"
#include "storage/files.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

absl::Status Needed(std::string_view ability, const absl::Status& status) {
  if (status.ok()) return status;
  return absl::FailedPreconditionError(
      absl::StrCat("a job must be able to ", ability, " there (", status.message(), ")"));
}

// The values and the optimizer's state, each once: what a lone rank holds with no ZeRO.
int64_t CheckpointBytes(const ModelSpec& model, TrainConfig config, bool omits_base) {
  config.zero = {};
  const WorkerMemory held = EstimateMemory(model, config, /*workers=*/1, /*tokens=*/1);
  const bool has_masters = config.precision != Precision::kFp32;
  if (omits_base) {
    return held.optimizer +
           (has_masters ? 0 : 4 * CountAdapterParameters(model, config.lora).value_or(0));
  }
  const bool only_masters = has_masters && config.lora.rank == 0;
  return held.optimizer + (only_masters ? 0 : held.weights);
}

// checkpoints/ may be a link or a mount.
bool HasOwnDiskForCheckpoints(const OutFolder& out) {
  struct stat top{};
  struct stat checkpoints{};
  return stat(out.path().c_str(), &top) == 0 &&
         stat(out.checkpoints().c_str(), &checkpoints) == 0 && top.st_dev != checkpoints.st_dev;
}

}  // namespace

absl::Status RehearseSave(const fs::path& dir) {
  FileSystem& system = FileSystem::Real();
  // A sweep of checkpoints knows both names.
  const fs::path staged = dir / HiddenName("rehearsal", absl::StrCat(kSaving, 1));
  const fs::path published = dir / HiddenName("rehearsal", kDeleting);
  const absl::Cleanup leave_nothing = [&] {
    RemoveAll(staged).IgnoreError();
    RemoveAll(published).IgnoreError();
  };
  ZEROD_RETURN_IF_ERROR(Needed("create folders", CreateDirectories(staged)));
  ZEROD_RETURN_IF_ERROR(Needed("write and sync files", WriteNewFile(staged / "file", "old")));
  ZEROD_RETURN_IF_ERROR(Needed("replace files", WriteFileAtomically(staged / "file", "new")));
  ZEROD_RETURN_IF_ERROR(Needed("rename folders", system.Rename(staged, published)));
  ZEROD_RETURN_IF_ERROR(Needed("rename folders", ReadFile(published / "file").status()));
  return Needed("remove folders", RemoveAll(published));
}

absl::Status CheckFreeSpace(const OutFolder& out, const JobSpec& job, const ModelSpec& model,
                            const TrainConfig& config, std::vector<std::string>& warnings) {
  std::error_code unknown;
  const fs::space_info space = fs::space(out.path(), unknown);
  if (unknown || space.capacity == 0) return absl::OkStatus();  // As on some FUSE mounts.
  const auto free = static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));
  const bool fp32 = job.export_precision == Precision::kFp32;
  const int64_t adapter = CountAdapterParameters(model, config.lora).value_or(0);
  const int64_t best = !job.keep_best ? 0 : adapter > 0 ? adapter : CountParameters(model);
  const int64_t result =
      (job.merges() ? CountParameters(model) * (fp32 ? 4 : 2) : 0) + (adapter + best) * 4;
  const int64_t checkpoint = HasOwnDiskForCheckpoints(out)
                                 ? 0
                                 : CheckpointBytes(model, config, job.built_in()->omits_base);
  const std::string sizes =
      absl::StrCat("it has ", ShortCount(free), "B free, but the result takes ", ShortCount(result),
                   "B", fp32 ? " (half with --export-dtype bf16)" : "", " and each checkpoint ",
                   ShortCount(checkpoint), "B (--keep-checkpoints is ", job.keep_checkpoints, ")");

  const int64_t steps_left = job.steps - out.earlier().step();
  const int64_t every = job.checkpoint_every > 0 ? job.checkpoint_every : job.steps;
  const int64_t certain_saves = steps_left > 0 ? (steps_left - 1) / every + 1 : 0;
  const int64_t more_kept =
      std::max(job.keep_checkpoints - out.earlier().inheritance.checkpoints().kept_size(), 0);
  // A checkpoint that does not fit takes no room, and does not stop the job.
  const int64_t fitting = checkpoint > 0 ? free / checkpoint : INT64_MAX;
  if (free - std::min({certain_saves, more_kept, fitting}) * checkpoint < result) {
    return out.Refuse(sizes);
  }
  // A save comes before the oldest checkpoint is removed.
  if (steps_left > 0 && fitting <= more_kept)
    warnings.push_back("saves to --out may fail: " + sizes);
  return absl::OkStatus();
}

}  // namespace zerod
