// What an `--out` holds of an earlier run, and whether a new command may continue it.

#ifndef ZEROD_JOB_PREPARE_EARLIER_JOB_H_
#define ZEROD_JOB_PREPARE_EARLIER_JOB_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "zerod/v1/records.pb.h"

namespace zerod {

// The checkpoints say where to resume. The store, if it is still there, only adds the history.
struct EarlierJob {
  struct Damaged {
    std::string tag;
    std::string why;
  };

  // Changes nothing. `has_summary` stands in for a store that is gone.
  static absl::StatusOr<EarlierJob> Read(const std::filesystem::path& store,
                                         const std::filesystem::path& checkpoints,
                                         bool has_summary);
  // For a script, which takes over only the metrics of an earlier one.
  static absl::StatusOr<EarlierJob> OfScript(const std::filesystem::path& store);

  // Of the checkpoint to resume from; 0 if there is none.
  int64_t step() const;
  // Why the job `now` cannot follow this one, if it cannot. `now` has its config as it would be at
  // this job's length.
  std::optional<std::string> Obstacle(const JobSpec& now) const;
  // Whether `now` would write something else after the same steps.
  bool HasOtherResult(const JobSpec& now) const;
  // What to tell whoever resumes it as `now`, and with metrics up to that step.
  std::vector<std::string> ResumeNotes(const JobSpec& now, int64_t reported) const;

  std::optional<v1::Job> stored;
  // What DescribedJob() gives, if it has a checkpoint or has finished.
  std::optional<JobSpec> spec;
  bool finished = false;
  bool lost_best = false;  // The newest checkpoint's best weights are not there.
  v1::Inheritance inheritance;
  std::vector<Damaged> damaged;
};

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_EARLIER_JOB_H_
