// The tasks that clear up after a job that has ended.

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "core/best_choice.h"
#include "core/status_macros.h"
#include "core/url.h"
#include "job/prepare/job_file.h"
#include "job/prepare/out_folder.h"
#include "storage/checkpoint/layout.h"
#include "storage/file_lock.h"
#include "storage/files.h"
#include "worker/tasks/tasks.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// Returns once the job's ranks are dead. The lock is null in an object store.
absl::StatusOr<std::unique_ptr<FileLock>> TakeOver(const v1::JobFolder& folder,
                                                   TaskContext& context) {
  constexpr absl::Duration kPause = absl::Milliseconds(100);
  ZEROD_RETURN_IF_ERROR(
      context.Decline(context.roots.Find(folder.dir(), Roots::Access::kWrite).status()));
  if (!IsDirectory(folder.dir())) return context.Decline(NotHere(folder.dir()));
  if (IsUrl(folder.dir())) {
    absl::SleepFor(absl::Seconds(2));  // No lock tells when the ranks are dead.
    ZEROD_RETURN_IF_ERROR(CheckFolder(folder, context));
    return nullptr;
  }
  // Rank 0 has the lock until it is dead. The first pause is for the other ranks.
  for (absl::Duration waited;; waited += kPause) {
    absl::SleepFor(kPause);
    auto lock = FileLock::Take(fs::path(folder.dir()) / kLockFile, FileLock::Mode::kExclusive);
    ZEROD_RETURN_IF_ERROR(CheckFolder(folder, context));
    if (!absl::IsAborted(lock.status()) || waited > absl::Minutes(1)) return lock;
  }
}

// Whether a job gave it that name: "step-7", and what storage/checkpoint/layout.h makes of that. A
// copy such as "step-7-keep" is its user's.
bool IsJobsCheckpoint(const fs::path& path) {
  const std::string name = path.filename();
  const size_t mark = name.find('~');
  const std::string tag = mark == std::string::npos ? TagOfFolder(path) : name.substr(0, mark);
  std::string_view step = absl::StripPrefix(tag, ".");
  return absl::ConsumePrefix(&step, "step-") && !step.empty() &&
         std::ranges::all_of(step, absl::ascii_isdigit);
}

bool IsJobsLog(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with("rank-") || name.starts_with("worker-") ||
         name.starts_with("server.log") || name.starts_with("trackers.log");
}

// And then `dir`, if that is empty. It follows no link.
absl::Status RemoveFrom(const fs::path& dir, bool (*is_jobs)(const fs::path&)) {
  const absl::StatusOr<FileSystem::Info> info = FileSystem::Real().Examine(dir);
  if (absl::IsNotFound(info.status()) || (info.ok() && info->is_link)) return absl::OkStatus();
  ZEROD_ASSIGN_OR_RETURN(const std::vector<std::string> names, FileSystem::Real().List(dir));
  for (const std::string& name : names) {
    if (is_jobs(dir / name)) ZEROD_RETURN_IF_ERROR(RemoveAll(dir / name));
  }
  if (!IsUrl(dir.native())) rmdir(dir.c_str());
  return absl::OkStatus();
}

}  // namespace

absl::Status Sweep(const v1::JobFolder& folder, TaskContext& context) {
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<FileLock> lock, TakeOver(folder, context));
  return RemoveUnfinished(folder.dir());
}

absl::Status Purge(const v1::JobFolder& folder, const v1::PurgeTask& task, TaskContext& context) {
  ZEROD_ASSIGN_OR_RETURN(std::unique_ptr<FileLock> lock, TakeOver(folder, context));
  const fs::path out = folder.dir();
  if (!task.script()) {
    ZEROD_RETURN_IF_ERROR(RemoveUnfinished(out));
    ZEROD_RETURN_IF_ERROR(RemoveFrom(out / "checkpoints", IsJobsCheckpoint));
    for (const std::string_view name : std::initializer_list<std::string_view>{
             "model", kAdapterDir, kBestDir, "exports", "tensorboard", kJobFile})
      ZEROD_RETURN_IF_ERROR(RemoveAll(out / name));
  }
  ZEROD_RETURN_IF_ERROR(RemoveFrom(out / "logs", IsJobsLog));
  for (const char* name : {kMetricsFile, kSummaryFile})
    ZEROD_RETURN_IF_ERROR(RemoveAll(out / name));
  // Last, since it says whose the folder is. NFS would keep the lock's file while that is open.
  lock.reset();
  ZEROD_RETURN_IF_ERROR(RemoveAll(out / "state"));
  if (!IsUrl(out.native())) rmdir(out.c_str());
  return absl::OkStatus();
}

}  // namespace zerod
