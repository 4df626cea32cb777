// Ties a job to one model, whatever happens to its folder later.

#ifndef ZEROD_JOB_PREPARE_JOB_WEIGHTS_H_
#define ZEROD_JOB_PREPARE_JOB_WEIGHTS_H_

#include "absl/status/status.h"
#include "core/job_spec.h"
#include "job/prepare/job_model.h"
#include "job/prepare/out_folder.h"

namespace zerod {

// Downloads and reads the weights, and puts what identifies the model in `job`, which has a
// BuiltInSpec. If the job in `out` had the same model, `model` gets that job's small files.
absl::Status FixModel(const TrainOptions& options, const OutFolder& out, FoundModel& model,
                      JobSpec& job, Observer& observer);

// Gives `out` its own copy of the small files. Call it once the data is tokenized: it fails if they
// have changed meanwhile.
absl::Status CopyModelFiles(const FoundModel& model, const OutFolder& out);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_JOB_WEIGHTS_H_
