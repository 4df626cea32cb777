// Which job writes where, and whose files lie there. Paths are compared as text.

#ifndef ZEROD_SERVER_JOBS_FOLDERS_H_
#define ZEROD_SERVER_JOBS_FOLDERS_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "rpc/access.h"
#include "storage/job_store/job_store.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

class Folders {
 public:
  // `store` knows the jobs that have ended.
  explicit Folders(const JobStore& store) : store_(store) {}

  // Call it for a new job, one with a new spec, and one that has ended. Until then `job` must last.
  void Update(const v1::Job& job);

  // These fail if a job that has not ended, other than `own_id`, writes there.
  absl::Status CheckNobodyWrites(const std::string& path, const std::string& own_id) const;
  absl::Status CheckOutputsAreFree(const v1::JobSpec& spec, const std::string& own_id) const;
  // Fails if a job that has not ended takes its model, its data or its checkpoint from in there.
  absl::Status CheckNobodyReads(const std::string& folder) const;
  // For a job that has ended. Fails if a later one has written to its folder.
  absl::Status CheckIsLatest(const v1::Job& job) const;

  // PermissionDenied if `path` is in the folder of a job that is not the caller's or, to write,
  // around one.
  absl::Status CheckMayUse(const std::string& path, bool writes, const Principal& caller) const;
  // The same for each path of a new job.
  absl::Status CheckMayUse(const v1::Job& job, const Principal& caller) const;

 private:
  struct Output {
    const v1::Job* job = nullptr;
    std::string path;
  };

  std::vector<const Output*> OutputsAt(const std::string& key, bool below) const;

  const JobStore& store_;
  std::multimap<std::string, Output> outputs_;               // By FolderKey().
  std::map<const v1::Job*, std::vector<std::string>> keys_;  // Of each job that has not ended.
};

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_FOLDERS_H_
