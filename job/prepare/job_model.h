// From --model to the one model that a job uses, whatever happens to its folder later.

#ifndef ZEROD_JOB_PREPARE_JOB_MODEL_H_
#define ZEROD_JOB_PREPARE_JOB_MODEL_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "job/prepare/observer.h"
#include "job/prepare/out_folder.h"
#include "job/prepare/train_options.h"
#include "models/spec/model_spec.h"

namespace zerod {

struct FoundModel {
  std::filesystem::path dir;
  ModelSpec spec;
  // The small files by name, and the folder that they were read from.
  std::map<std::string, std::string> files;
  std::filesystem::path files_dir;
};

// Downloads no weights. Of a hub model that an `earlier` job had too, it takes that job's commit.
absl::StatusOr<FoundModel> FindJobModel(const TrainOptions& options,
                                        const std::optional<JobSpec>& earlier, Observer& observer);

// Downloads and reads the weights, and puts what identifies the model in `job`, which has a
// BuiltInSpec. If the job in `out` had the same model, `model` gets that job's small files.
absl::Status FixModel(const TrainOptions& options, const OutFolder& out, FoundModel& model,
                      JobSpec& job, Observer& observer);

// Gives `out` its own copy of the small files. Call it once the data is tokenized: it fails if they
// have changed meanwhile.
absl::Status CopyModelFiles(const FoundModel& model, const OutFolder& out);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_JOB_MODEL_H_
