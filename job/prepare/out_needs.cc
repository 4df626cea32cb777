#include "job/prepare/out_needs.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "core/number_text.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "job/plan/memory_estimate.h"
#include "job/plan/memory_fit.h"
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

// checkpoints/ may be a link or a mount.
bool HasOwnDiskForCheckpoints(const OutFolder& out) {
  if (IsUrl(out.stored().native())) return true;
  struct stat top{};
  struct stat checkpoints{};
  return stat(out.path().c_str(), &top) == 0 &&
         stat(out.checkpoints().c_str(), &checkpoints) == 0 && top.st_dev != checkpoints.st_dev;
}

// What this machine's workers will offload, by disk.
absl::StatusOr<std::map<dev_t, int64_t>> CheckOffloadRoom(const ConfigRequest& request,
                                                          const TrainConfig& config) {
  const WorkerMemory needed = MeasureFit(request, config).needed;
  const int workers = std::clamp(request.workers_per_device, 1, request.workers);
  std::map<dev_t, int64_t> by_disk;
  for (const auto& [folder, bytes] : {std::pair{config.zero.optimizer_path, needed.optimizer_file},
                                      {config.zero.param_path, needed.weights_file}}) {
    if (bytes == 0) continue;
    std::error_code error;
    fs::path existing = fs::absolute(folder, error);  // The ranks create the rest.
    struct stat info{};
    while (stat(existing.c_str(), &info) != 0 && existing.has_relative_path())
      existing = existing.parent_path();
    if (!S_ISDIR(info.st_mode) || access(existing.c_str(), W_OK) != 0) {
      return absl::InvalidArgumentError(absl::StrCat("cannot use the nvme_path ", folder, ": ",
                                                     existing.native(),
                                                     " is no folder that this user may write in"));
    }
    const int64_t sum = by_disk[info.st_dev] += bytes * workers;
    const fs::space_info space = fs::space(existing, error);
    if (error || space.capacity == 0 || std::cmp_less_equal(sum, space.available)) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "the nvme_path ", folder, " has ", ShortCount(static_cast<int64_t>(space.available)),
        "B free, but this machine's ", Counted(workers, "worker"), " would offload ",
        ShortCount(sum), "B there"));
  }
  return by_disk;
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

absl::Status CheckFreeSpace(const OutFolder& out, const JobSpec& job, const ConfigRequest& request,
                            const TrainConfig& config, std::vector<std::string>& warnings) {
  const ModelSpec& model = request.model;
  ZEROD_ASSIGN_OR_RETURN(auto offloaded, CheckOffloadRoom(request, config));
  struct stat disk{};
  const int64_t taken = stat(out.path().c_str(), &disk) == 0 ? offloaded[disk.st_dev] : 0;
  std::error_code unknown;
  const fs::space_info space = fs::space(out.path(), unknown);
  if (unknown || space.capacity == 0) return absl::OkStatus();  // As on some FUSE mounts.
  const auto free = static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX)) - taken;
  const bool fp32 = job.export_precision == Precision::kFp32;
  const int64_t adapter = CountAdapterParameters(model, config.lora).value_or(0);
  const int64_t best = !job.keep_best ? 0 : adapter > 0 ? adapter : CountParameters(model);
  const int64_t result =
      (job.merges() ? CountParameters(model) * (fp32 ? 4 : 2) : 0) + (adapter + best) * 4;
  const int64_t checkpoint = HasOwnDiskForCheckpoints(out)
                                 ? 0
                                 : EstimateCheckpoint(model, config, !job.built_in()->omits_base);
  const std::string sizes =
      absl::StrCat("it has ", ShortCount(free), "B free", taken > 0 ? " beside the offload" : "",
                   ", but the result takes ", ShortCount(result), "B",
                   fp32 ? " (half with --export-dtype bf16)" : "", " and each checkpoint ",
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
