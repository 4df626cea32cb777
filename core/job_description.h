// A JobSpec as strings: the `description` of v1::JobSpec, which each checkpoint's manifest copies
// as its `job`. This is a stored format, so a key never changes its name or its meaning.
//
// The readers here skip keys that they do not know. Those are not lost: the coordinator stores a
// description as it was submitted, and the ranks copy it into manifests as it arrives.

#ifndef ZEROD_CORE_JOB_DESCRIPTION_H_
#define ZEROD_CORE_JOB_DESCRIPTION_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "core/job_spec.h"

namespace zerod {

using JobDescription = std::map<std::string, std::string>;

// Ranks add this key to a manifest's copy: the learning rate changes so far. It is not in a spec.
inline constexpr char kLrJournalKey[] = "lr_journal";
// Likewise: the best of the evaluations before that step. See core/best_choice.h.
inline constexpr char kBestKey[] = "best";
// In place of a description, in a checkpoint that `zerod import` made.
inline constexpr char kImportedKey[] = "imported";
inline constexpr char kEvalFingerprintKey[] = "eval_fingerprint";

// Each is there only if that field of BuiltInSpec is set.
inline constexpr char kOmitsBaseKey[] = "omits_base";
inline constexpr char kTransformersKey[] = "transformers";

JobDescription DescriptionOf(const JobSpec& job);

// Completes `job`, which has the other fields of a v1::JobSpec, from that message's description. A
// client may leave out any key, but a malformed value is InvalidArgument.
absl::Status CompleteFromDescription(const JobDescription& description, JobSpec& job);

// Enough of a job to tell whether another may resume it. What has no key, such as `out_dir`, keeps
// its default. InvalidArgument if a key that every prepared job has is missing or malformed.
absl::StatusOr<JobSpec> DescribedJob(const JobDescription& description, std::string config_json);

// As much as any description says of the workload. With no keys, it is an empty BuiltInSpec.
WorkloadSpec DescribedWorkload(const JobDescription& description);

}  // namespace zerod

#endif  // ZEROD_CORE_JOB_DESCRIPTION_H_
