#include "models/hf/base_weights.h"

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "models/hf/added_tokens.h"
#include "models/hf/model_folder.h"
#include "models/hf/weights_digest.h"

namespace zerod {

absl::Status WeightsAreGone(const BuiltInSpec& job, std::string_view how) {
  return absl::InvalidArgumentError(absl::StrCat(
      job.model_dir, " no longer has the weights that the job was prepared with (", how,
      "). Put them back, or give --model their new folder, and run the job again"));
}

WeightReader ReadBase(const BuiltInSpec& job, const ModelSpec& stored) {
  return WithMeanRows(stored, [job, weights = ModelWeights::Open(job.model_dir, stored)](
                                  const std::string& name, int64_t offset, std::span<float> out) {
    if (!weights.ok()) return WeightsAreGone(job, weights.status().message());
    const absl::Status status = weights->Read(name, offset, out);
    return absl::IsDataLoss(status) ? WeightsAreGone(job, status.message()) : status;
  });
}

absl::StatusOr<uint64_t> DigestBase(const BuiltInSpec& job, const ModelSpec& stored,
                                    const WeightReader& read, int part, int parts) {
  if (!job.transformers) return DigestWeights(stored, read, part, parts);
  absl::StatusOr<uint64_t> digest = DigestWeightFiles(job.model_dir, part, parts);
  return digest.ok() ? digest : WeightsAreGone(job, digest.status().message());
}

absl::Status CheckBase(const BuiltInSpec& job, const ModelSpec& stored, const WeightReader& read) {
  ZEROD_ASSIGN_OR_RETURN(const uint64_t digest, DigestBase(job, stored, read, 0, 1));
  return absl::StrCat(digest) == job.weights_digest ? absl::OkStatus() : WeightsAreGone(job);
}

}  // namespace zerod
