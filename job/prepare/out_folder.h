// The folder of `--out`: who holds it, what ran in it before, and what may be replaced.
//
// If that is a URL, the work is done in its LocalPath(), and the lock holds only for this host. The
// checkpoints and the result are in the store alone, and Begin() stores what other hosts need.

#ifndef ZEROD_JOB_PREPARE_OUT_FOLDER_H_
#define ZEROD_JOB_PREPARE_OUT_FOLDER_H_

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "job/output/job_report.h"
#include "job/prepare/earlier_job.h"
#include "job/prepare/observer.h"
#include "models/hf/folder_layout.h"
#include "rpc/endpoint.h"
#include "storage/file_lock.h"

namespace zerod {

// Removes the saves and exports that killed ranks left unfinished. Call it with the folder's lock.
absl::Status RemoveUnfinished(const std::filesystem::path& out_dir);

class OutFolder {
 public:
  // A script may have anything of its own in the folder, and zerod saves nothing there for it.
  enum class Use { kTraining, kScript };

  // Creates and locks the folder. Refuses one that another `train` holds, in which a job could not
  // save, or in which it would replace something that zerod did not write. While the folder is
  // held, it retries for as long as `wait` returns true.
  static absl::StatusOr<std::unique_ptr<OutFolder>> Claim(const std::string& out, Use use,
                                                          const std::function<bool()>& wait = {});
  ~OutFolder();

  const std::filesystem::path& path() const { return path_; }      // Absolute.
  const std::filesystem::path& stored() const { return stored_; }  // That, or the URL.
  std::filesystem::path model() const { return stored_ / "model"; }
  std::filesystem::path result(const JobSpec& job) const {
    return job.merges() ? model() : stored_ / kAdapterDir;
  }
  std::filesystem::path logs() const { return path_ / "logs"; }
  std::filesystem::path checkpoints() const { return stored_ / "checkpoints"; }
  std::filesystem::path store() const { return state() / "db"; }
  std::filesystem::path tokens() const { return state() / "tokens"; }
  std::filesystem::path model_files() const { return state() / "model_files"; }
  // Where those two, and job.json, go until Begin().
  std::filesystem::path scratch() const { return state() / "preparing"; }
  std::filesystem::path new_tokens() const { return scratch() / "tokens"; }
  std::filesystem::path new_model_files() const { return scratch() / "model_files"; }

  const EarlierJob& earlier() const { return earlier_; }
  // Whether the job `now`, which has no Obstacle(), has nothing left to do here.
  bool HoldsResultOf(const JobSpec& now) const;
  // For such a job. `train` may have been killed between the job's end and its summary.
  absl::Status CompleteSummary() const;
  // For such a job: says so if `now` has other --eval-data than the result was evaluated on.
  void NoteUnusedEvalData(const JobSpec& now, Observer& observer) const;
  // With all the steps of the earlier job. Call it before Begin().
  absl::StatusOr<JobReport> OpenReport() const;

  // Makes way for the job `now`: moves the earlier result and damaged checkpoints
  // aside, and removes the store, whose steps must be in metrics.jsonl by now.
  absl::Status Begin(const JobSpec& now, Observer& observer);
  // Unless Begin() was called, leaves things as Claim() found them. The destructor calls it.
  void Abandon() const;

  // A file for a shell to source, with the coordinator's address and token. Only its owner reads
  // it.
  absl::Status GrantAccess(const Endpoint& endpoint, std::string_view job_id) const;
  // The viewer's token, and a file that signs a browser in with it, whose URL is returned. Only
  // their owner reads them.
  absl::StatusOr<std::string> GrantViewing(std::string_view page_url, std::string_view token) const;
  void WithdrawAccess() const;

  absl::Status Refuse(std::string_view why) const;

 private:
  OutFolder() = default;

  std::filesystem::path state() const { return path_ / "state"; }
  std::filesystem::path lock_file() const { return path_ / kLockFile; }
  std::filesystem::path access_file() const { return state() / "coordinator.env"; }
  std::filesystem::path viewer_token_file() const { return state() / "viewer.token"; }
  std::filesystem::path sign_in_file() const { return state() / "page.html"; }

  absl::Status Take(const std::string& out);
  absl::Status Lock();
  bool in_store() const { return stored_ != path_; }
  absl::StatusOr<bool> FollowStore() const;
  absl::Status BeginInStore(const JobSpec& now) const;
  absl::Status MoveResultsAside(Observer& observer) const;
  absl::Status CheckIsOurs(bool was_marked) const;

  Use use_ = Use::kTraining;
  std::string name_;  // As typed.
  std::filesystem::path path_;
  std::filesystem::path stored_;
  std::unique_ptr<FileLock> lock_;
  bool contended_ = false;                      // Lock() failed because of another process.
  std::vector<std::filesystem::path> created_;  // Innermost first.
  EarlierJob earlier_;
};

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_OUT_FOLDER_H_
