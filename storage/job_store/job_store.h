// The coordinator's database: the users, and every job with its status, checkpoints, steps and
// events.

#ifndef ZEROD_STORAGE_JOB_STORE_JOB_STORE_H_
#define ZEROD_STORAGE_JOB_STORE_JOB_STORE_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "storage/descriptor.h"
#include "storage/job_store/job_change.h"
#include "zerod/v1/records.pb.h"

namespace rocksdb {
class DB;
}  // namespace rocksdb

namespace zerod {

// Each that is set must match. `state` and `name` exclude each other.
struct JobFilter {
  std::string owner;
  v1::JobState state = v1::JOB_STATE_UNSPECIFIED;
  std::string name;
};

// Thread-safe. A read sees only what is durable, and does not wait for a write.
class JobStore {
 public:
  static constexpr int kFormat = 3;

  // A job that has written to a folder.
  struct FolderUse {
    std::string folder;
    int64_t sequence = 0;
    std::string owner;
  };
  // Each call returns the next values, of about so many bytes, and at last none.
  using Snapshot = std::function<absl::StatusOr<std::vector<v1::StoredValue>>(size_t bytes)>;

  enum class Mode {
    kReadWrite,  // Creates the store if there is none. One process at a time.
    kReadOnly,   // Changes no file. NotFound if there is no store.
  };

  // A store in a newer format is a FailedPrecondition error, and a damaged one is DataLoss. Both
  // are left as they are. A last write that was cut short is dropped: nobody was told of it.
  static absl::StatusOr<std::unique_ptr<JobStore>> Open(const std::filesystem::path& dir,
                                                        Mode mode);
  virtual ~JobStore();

  // In order, all or nothing, with one sync. They are on disk when the call returns.
  virtual absl::Status Write(absl::Span<const JobWrite> writes);

  // All, in order of submission.
  absl::StatusOr<std::vector<v1::Job>> ReadJobs() const;
  absl::StatusOr<v1::Job> ReadJob(std::string_view job_id) const;  // Or NotFound.
  // The steps that follow `after_step`, in order; at most `limit` of them.
  absl::StatusOr<std::vector<v1::StepRecord>> ReadSteps(std::string_view job_id, int64_t after_step,
                                                        size_t limit) const;
  absl::StatusOr<std::vector<v1::JobEvent>> ReadEvents(std::string_view job_id, int64_t after_event,
                                                       size_t limit) const;
  absl::StatusOr<std::map<std::string, std::string>> ReadRendezvous(std::string_view job_id) const;

  // The rest is for a store that is open for writing, and costs the same however many jobs it has.

  // Those that are not filed as ended, in order of submission.
  absl::StatusOr<std::vector<v1::Job>> ReadOpenJobs() const;
  // The greatest of any job that is not open.
  absl::StatusOr<int64_t> ReadLastSequence() const;
  absl::StatusOr<std::string> FindRequest(std::string_view request_id) const;  // Its job, or empty.
  // Outlines, from the sequence `newest` down.
  absl::StatusOr<std::vector<v1::Job>> ListEnded(const JobFilter& filter, int64_t newest,
                                                 size_t limit) const;
  // The ids of those that ended first, before `time`.
  absl::StatusOr<std::vector<std::string>> ListEndedBefore(double time, size_t limit) const;
  // Of ended jobs: the latest in `folder` or, with `below`, in each folder in there too.
  absl::StatusOr<std::vector<FolderUse>> ListFolderUses(std::string_view folder, bool below) const;
  absl::StatusOr<std::vector<v1::User>> ReadUsers() const;
  absl::StatusOr<bool> IsBackup() const;
  // Of all that is durable now. The store must outlive it.
  Snapshot TakeSnapshot() const;

 protected:
  // For a subclass that wraps Write().
  JobStore(JobStore&& other) noexcept;

 private:
  JobStore(std::unique_ptr<rocksdb::DB> db, Descriptor written);

  std::unique_ptr<rocksdb::DB> db_;
  Descriptor written_;  // The file WRITTEN.
};

}  // namespace zerod

#endif  // ZEROD_STORAGE_JOB_STORE_JOB_STORE_H_
