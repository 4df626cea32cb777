// Reads a Hugging Face model folder. Needs no LibTorch, so the CLI checks a model before it starts
// anything.

#ifndef ZEROD_MODELS_HF_MODEL_FOLDER_H_
#define ZEROD_MODELS_HF_MODEL_FOLDER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/config/config.h"
#include "models/spec/model_spec.h"

namespace zerod {

absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& dir);

// That of most of the weights in `dir`, whatever model they are of.
absl::StatusOr<std::optional<Precision>> ReadMainPrecision(const std::filesystem::path& dir);

// The weights in a folder's safetensors files, one or several.
class ModelWeights {
 public:
  // Reads only the headers, and checks that each of ListParameters(spec) is there in its shape.
  static absl::StatusOr<ModelWeights> Open(const std::filesystem::path& dir, const ModelSpec& spec);

  // Reads elements [offset, offset + out.size()) of a parameter, named as in ListParameters(), as
  // fp32. It maps nothing, and holds at most 1 MiB besides `out`.
  absl::Status Read(std::string_view name, int64_t offset, std::span<float> out) const;
  // That in which all of them are stored, if there is one.
  std::optional<Precision> precision() const;

 private:
  struct Index;
  std::shared_ptr<const Index> index_;
};

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_MODEL_FOLDER_H_
