// Tells whether a model's weights are still those that a job was prepared with.

#ifndef ZEROD_MODELS_HF_WEIGHTS_DIGEST_H_
#define ZEROD_MODELS_HF_WEIGHTS_DIGEST_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "models/hf/export_model.h"

namespace zerod {

// The digest is the sum of a hash of each parameter's name and fp32 values, so threads or ranks can
// share the reading. This returns one of `parts` that add up to it. It is stored, in decimal.
absl::StatusOr<uint64_t> DigestWeights(const ModelSpec& spec, const WeightReader& read, int part,
                                       int parts);

// The same for a model that is not built in. It is of the bytes of the files in `dir`.
absl::StatusOr<uint64_t> DigestWeightFiles(const std::filesystem::path& dir, int part, int parts);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_WEIGHTS_DIGEST_H_
