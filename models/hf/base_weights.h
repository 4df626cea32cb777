// The weights that a job began with, from its model's folder.

#ifndef ZEROD_MODELS_HF_BASE_WEIGHTS_H_
#define ZEROD_MODELS_HF_BASE_WEIGHTS_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "models/hf/export_model.h"
#include "models/spec/model_spec.h"

namespace zerod {

// InvalidArgument, with what to do.
absl::Status WeightsAreGone(const BuiltInSpec& job, std::string_view how = "it has others");

// Of a built-in model, where `stored` is the spec of its config.json. The files stay open, so they
// may be moved or replaced. An error shows only in a read.
WeightReader ReadBase(const BuiltInSpec& job, const ModelSpec& stored);

// One of `parts` that add up to the job's `weights_digest` while its folder has the same weights.
// `read` is from ReadBase(), and plays no part for a module of transformers.
absl::StatusOr<uint64_t> DigestBase(const BuiltInSpec& job, const ModelSpec& stored,
                                    const WeightReader& read, int part, int parts);
// WeightsAreGone() unless they do.
absl::Status CheckBase(const BuiltInSpec& job, const ModelSpec& stored, const WeightReader& read);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_BASE_WEIGHTS_H_
