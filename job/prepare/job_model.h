// From --model and --adapter to what a job trains, and whose code runs it.

#ifndef ZEROD_JOB_PREPARE_JOB_MODEL_H_
#define ZEROD_JOB_PREPARE_JOB_MODEL_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "job/prepare/observer.h"
#include "job/prepare/train_options.h"
#include "models/hf/peft_adapter.h"
#include "models/hf/transformers.h"
#include "models/spec/model_spec.h"

namespace zerod {

// A folder or a hub id.
struct ModelName {
  // If this is a hub id and `known` a snapshot of it, that commit stands in for `revision`.
  absl::StatusOr<std::filesystem::path> Locate(const std::filesystem::path& known,
                                               bool with_weights, Observer& observer) const;

  std::string name;
  std::optional<std::string> revision;
};

struct FoundModel {
  ModelName base;  // --model, unless that is only an adapter.
  std::filesystem::path dir;
  ModelSpec stored;  // As its config says. It has an outline if transformers runs it.
  ModelSpec spec;    // With the tokens of the adapter and of --add-tokens.
  std::optional<PeftAdapter> adapter;
  // The small files by name, and a folder that has them.
  std::map<std::string, std::string> files;
  std::filesystem::path files_dir;
  std::shared_ptr<Transformers> transformers;  // Null with --implementation native.
  std::string why_transformers;                // If it was zerod's choice that it runs the model.
};

// Downloads no weights. Of a hub model that an `earlier` job had too, it takes that job's commit.
// It may write in `scratch`, which must last as long as the result.
absl::StatusOr<FoundModel> FindJobModel(const TrainOptions& options,
                                        const std::optional<JobSpec>& earlier,
                                        const std::filesystem::path& scratch, Observer& observer);

// What to tell of a model that transformers runs. Empty for another.
std::string DescribeImplementation(const FoundModel& model);

}  // namespace zerod

#endif  // ZEROD_JOB_PREPARE_JOB_MODEL_H_
