// Writes a model's weights as a Hugging Face folder, and hashes them.

#ifndef ZEROD_MODELS_HF_EXPORT_MODEL_H_
#define ZEROD_MODELS_HF_EXPORT_MODEL_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "models/spec/model_spec.h"
#include "storage/files.h"

namespace zerod {

// Fills `out` with a parameter's fp32 elements from `offset` on.
using WeightReader =
    std::function<absl::Status(const std::string& name, int64_t offset, std::span<float> out)>;

// Reads every parameter, in name order and in pieces of a few MiB, and returns the hash of their
// names and fp32 values.
absl::StatusOr<std::string> HashWeights(const ModelSpec& spec, const WeightReader& read);

inline constexpr int64_t kDefaultMaxFileBytes = 5'000'000'000;

// Does what HashWeights() does, with exactly the same calls of `read`, and on the way writes a
// Hugging Face folder with the config and the tokenizer of `source_dir`. `dir` appears whole and
// synced, or not at all. A file has at most `max_file_bytes` of weights, or else one tensor.
absl::StatusOr<std::string> ExportModel(const ModelSpec& spec, const WeightReader& read,
                                        const std::filesystem::path& source_dir,
                                        Precision precision, const std::filesystem::path& dir,
                                        int64_t max_file_bytes = kDefaultMaxFileBytes);

// The same, given the content of the source's files by name. config.json must be among them.
absl::StatusOr<std::string> ExportModel(const ModelSpec& spec, const WeightReader& read,
                                        const std::map<std::string, std::string>& source_files,
                                        Precision precision, const std::filesystem::path& dir,
                                        int64_t max_file_bytes = kDefaultMaxFileBytes);

// An empty folder to publish as `dir`, but for the files of the user's own that `dir` has.
absl::StatusOr<StagedPath> StageModelFolder(const std::filesystem::path& dir);

// The two for a model that is not built in: its folder has only the weights.
absl::StatusOr<std::string> HashTensors(std::span<const ParameterSpec> tensors,
                                        const WeightReader& read);
absl::StatusOr<std::string> ExportTensors(std::span<const ParameterSpec> tensors,
                                          const WeightReader& read, Precision precision,
                                          const std::filesystem::path& dir);
// The same as a single file, in fp32.
absl::StatusOr<std::string> ExportTensorFile(std::span<const ParameterSpec> tensors,
                                             const WeightReader& read,
                                             const std::filesystem::path& path);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_EXPORT_MODEL_H_
