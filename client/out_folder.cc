#include "client/out_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "client/job_report.h"
#include "core/status_macros.h"
#include "storage/files.h"
#include "storage/job_store.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

// A link exists even if its target does not.
bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

absl::Status Remove(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  return absl::ErrnoToStatus(error.value(), "cannot remove " + path.native());
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  return absl::ErrnoToStatus(error.value(), "cannot rename " + from.native());
}

}  // namespace

absl::StatusOr<std::unique_ptr<OutFolder>> OutFolder::Claim(const std::string& out) {
  std::unique_ptr<OutFolder> folder(new OutFolder());
  folder->name_ = out;
  std::error_code error;
  folder->path_ = fs::weakly_canonical(fs::absolute(out, error), error);
  if (error) return folder->Refuse(error.message());
  if (!folder->path_.has_filename()) folder->path_ = folder->path_.parent_path();
  if (Exists(folder->path_) && !IsDirectory(folder->path_))
    return folder->Refuse("it is not a folder");

  // The lock's file is also the mark of a folder that zerod has written to.
  if (!Exists(folder->lock_file())) {
    for (const char* name : {"model", kMetricsFile, kSummaryFile, "state"}) {
      const fs::path path = folder->path_ / name;
      if (!Exists(path) || (path == folder->state() && fs::is_empty(path, error))) continue;
      return folder->Refuse(absl::StrCat("it holds '", name, "', which zerod did not write"));
    }
  }
  ZEROD_RETURN_IF_ERROR(folder->Lock());
  ZEROD_RETURN_IF_ERROR(folder->ReadPrevious());

  // A job writes model/ after its last step, and at no other time.
  const std::optional<v1::Job>& previous = folder->previous_;
  if (Exists(folder->model()) &&
      (!previous || previous->status().step_state().step() < previous->spec().steps())) {
    return folder->Refuse("it holds 'model', which zerod did not write");
  }
  ZEROD_RETURN_IF_ERROR(Remove(folder->scratch()));
  ZEROD_RETURN_IF_ERROR(CreateDirectories(folder->scratch()));
  return folder;
}

absl::Status OutFolder::Lock() {
  for (fs::path path = lock_file(); !Exists(path) && path.has_relative_path();
       path = path.parent_path()) {
    created_.push_back(path);
  }
  std::error_code error;
  fs::create_directories(state(), error);
  if (error) return Refuse(absl::StrCat("it cannot be created: ", error.message()));
  lock_ = open(lock_file().c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock_ < 0) return Refuse(absl::StrCat("it cannot be written: ", std::strerror(errno)));
  const bool acquired = flock(lock_, LOCK_EX | LOCK_NB) == 0;
  if (!acquired && errno != EWOULDBLOCK) {
    return Refuse(absl::StrCat("it cannot be locked: ", std::strerror(errno)));
  }
  // A file with no name was abandoned by its holder after it was opened here.
  struct stat file{};
  if (!acquired || fstat(lock_, &file) != 0 || file.st_nlink == 0) {
    created_.clear();
    return Refuse("another `zerod train` is using it");
  }
  locked_ = true;
  return absl::OkStatus();
}

absl::Status OutFolder::ReadPrevious() {
  const absl::StatusOr<std::unique_ptr<JobStore>> opened =
      JobStore::Open(store(), JobStore::Mode::kReadOnly);
  if (absl::IsNotFound(opened.status())) return absl::OkStatus();
  const absl::StatusOr<std::vector<v1::Job>> jobs =
      opened.ok() ? (*opened)->ReadJobs() : opened.status();
  if (!jobs.ok()) return Refuse(jobs.status().message());
  if (!jobs->empty()) previous_ = jobs->back();
  return absl::OkStatus();
}

absl::Status OutFolder::Begin(const fs::path& model_dir, Console& console) {
  if (Exists(model())) {
    std::error_code ignored;
    if (fs::equivalent(model(), model_dir, ignored)) return Refuse("its model/ is the --model");
    // Probably the result of a job that died just before its end, but nothing proves it.
    fs::path aside = path_ / "model.old";
    for (int i = 2; Exists(aside); ++i) aside = path_ / absl::StrCat("model.old", i);
    ZEROD_RETURN_IF_ERROR(Rename(model(), aside));
    console.Note(absl::StrCat("moved the model/ of the unfinished job to ", aside.native()));
  }
  if (previous_) {
    const v1::JobStatus& status = previous_->status();
    console.Note(absl::StrCat(
        "the job in ", name_,
        status.state() == v1::JOB_STATE_SUCCEEDED
            ? " finished, but its model/ is gone"
            : absl::StrCat(" ended after ", status.step_state().step(), " of ",
                           Counted(previous_->spec().steps(), "step"), " with no result"),
        ". There are no checkpoints, so this one starts from step 1."));
  }
  created_.clear();
  // Without CURRENT there is no store, so being killed on the way leaves no damaged one.
  for (const fs::path& path : {path_ / kSummaryFile, store() / "CURRENT", store()}) {
    ZEROD_RETURN_IF_ERROR(Remove(path));
  }
  ZEROD_RETURN_IF_ERROR(Rename(new_tokens(), tokens()));
  ZEROD_RETURN_IF_ERROR(Remove(scratch()));
  return CreateDirectories(logs());
}

void OutFolder::Abandon() const {
  std::error_code ignored;
  if (locked_) fs::remove_all(scratch(), ignored);
  for (const fs::path& path : created_) fs::remove(path, ignored);  // Only if it is empty.
}

OutFolder::~OutFolder() {
  Abandon();
  if (lock_ >= 0) close(lock_);
}

absl::Status OutFolder::Refuse(std::string_view why) const {
  return absl::InvalidArgumentError(
      absl::StrCat("--out ", name_, ": ", why, ". Choose another --out."));
}

}  // namespace zerod
