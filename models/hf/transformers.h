// Asks transformers, in a Python process, for what is not built in. python/zerod/hf/ answers.

#ifndef ZEROD_MODELS_HF_TRANSFORMERS_H_
#define ZEROD_MODELS_HF_TRANSFORMERS_H_

#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "core/job_spec.h"
#include "host/subprocess.h"
#include "models/spec/model_spec.h"
#include "storage/descriptor.h"

namespace zerod {

// Thread-safe. The process starts at the first call, and uses no GPU.
class Transformers {
 public:
  // Its temporary files go to `scratch`.
  Transformers(std::filesystem::path scratch, bool trust_remote_code)
      : scratch_(std::move(scratch)), trust_remote_code_(trust_remote_code) {}

  // Calls one of the functions that python/zerod/hf/__main__.py lists. An exception there, or a
  // Python that cannot import it, is InvalidArgument.
  absl::StatusOr<nlohmann::json> Call(std::string_view function, const nlohmann::json& arguments);

  // A spec with an outline, from the config in `dir`. It needs no weights.
  absl::StatusOr<ModelSpec> Describe(const std::filesystem::path& dir);

 private:
  absl::Status Start() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::filesystem::path scratch_;
  const bool trust_remote_code_;
  absl::Mutex mutex_;
  Descriptor requests_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Subprocess> process_ ABSL_GUARDED_BY(mutex_);
};

// The fields of a Recipe in python/zerod/hf/model.py: the job's model before its first step, to
// compute in `precision`, with the small files in `files_dir`. If it `resumes`, it needs only the
// weights that a checkpoint lacks.
nlohmann::json RecipeOf(const BuiltInSpec& job, const std::filesystem::path& files_dir,
                        Precision precision, bool resumes);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_TRANSFORMERS_H_
