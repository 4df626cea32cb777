// The coordinator's database: every job, its status, checkpoints, steps and events.

#ifndef ZEROD_STORAGE_JOB_STORE_JOB_STORE_H_
#define ZEROD_STORAGE_JOB_STORE_JOB_STORE_H_

#include <cstdint>
#include <filesystem>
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

// Thread-safe. A read sees only what is durable, and does not wait for a write.
class JobStore {
 public:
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

  // In order of submission.
  absl::StatusOr<std::vector<v1::Job>> ReadJobs() const;
  // The steps that follow `after_step`, in order; at most `limit` of them.
  absl::StatusOr<std::vector<v1::StepRecord>> ReadSteps(std::string_view job_id, int64_t after_step,
                                                        size_t limit) const;
  absl::StatusOr<std::vector<v1::JobEvent>> ReadEvents(std::string_view job_id, int64_t after_event,
                                                       size_t limit) const;
  absl::StatusOr<std::map<std::string, std::string>> ReadRendezvous(std::string_view job_id) const;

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
