// Another job's checkpoint, from which a new job continues in a folder of its own.

#ifndef ZEROD_JOB_PREPARE_BORROWED_CHECKPOINT_H_
#define ZEROD_JOB_PREPARE_BORROWED_CHECKPOINT_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "job/prepare/out_folder.h"
#include "storage/checkpoint/checkpoint.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

class BorrowedCheckpoint {
 public:
  static absl::StatusOr<BorrowedCheckpoint> Open(const std::filesystem::path& dir);

  const JobSpec& spec() const { return spec_; }
  int64_t step() const { return checkpoint_.header().step_state.step; }

  // False if `out` has gone further, and simply resumes. An error if it holds some other job.
  absl::StatusOr<bool> IsNeededBy(const OutFolder& out) const;
  // A phrase for each way in which `now` trains otherwise than the checkpoint's job did. An error
  // for a change that the checkpoint's state would not fit.
  absl::StatusOr<std::vector<std::string>> Changes(const JobSpec& now) const;
  // Gives `out` a copy, which shares the disk's blocks if it can, and the metrics up to there if
  // they are `metrics` (which may be empty).
  absl::StatusOr<v1::Inheritance> Lend(const OutFolder& out, const JobSpec& now,
                                       const std::filesystem::path& metrics) const;

 private:
  BorrowedCheckpoint(Checkpoint checkpoint, JobSpec spec)
      : checkpoint_(std::move(checkpoint)), spec_(std::move(spec)) {}

  Checkpoint checkpoint_;
  JobSpec spec_;
};

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_BORROWED_CHECKPOINT_H_
