// The result of a job that trains transformers' own module, which only transformers can write.

#ifndef ZEROD_MODELS_HF_EXPORT_TRANSFORMERS_H_
#define ZEROD_MODELS_HF_EXPORT_TRANSFORMERS_H_

#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "models/hf/export_model.h"

namespace zerod {

struct ResultFolders {
  std::filesystem::path model;    // Empty: no model is written.
  std::filesystem::path adapter;  // Used if the job has one.
};

// Reads the `trained` tensors as HashTensors() does, and returns that hash. Python then puts them
// into the job's model, which it holds whole, and saves that with the small `files`.
absl::StatusOr<std::string> ExportThroughTransformers(
    const BuiltInSpec& job, const std::map<std::string, std::string>& files,
    std::span<const ParameterSpec> trained, const WeightReader& read, Precision precision,
    const ResultFolders& out);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_EXPORT_TRANSFORMERS_H_
