// Growing a vocabulary: the tokenizer's files, and the tables that have a row for each token.

#ifndef ZEROD_MODELS_HF_ADDED_TOKENS_H_
#define ZEROD_MODELS_HF_ADDED_TOKENS_H_

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "core/job_spec.h"
#include "models/hf/export_model.h"
#include "models/spec/model_spec.h"

namespace zerod {

// Makes each of `tokens` a special token in a model's small `files`, and returns their ids. One
// that the tokenizer has already keeps its id.
absl::StatusOr<std::set<int32_t>> AddTokens(std::span<const std::string> tokens,
                                            std::map<std::string, std::string>& files);

// The spec of config.json, with the vocabulary that the job trains.
inline ModelSpec WithJobsTokens(ModelSpec spec, const BuiltInSpec& job) {
  if (job.vocab > 0) spec.vocab = job.vocab;
  spec.trained_tokens = job.trained_tokens;
  return spec;
}

// `read` has the weights of `stored`. Past a table's last row, the result has the mean of its rows.
WeightReader WithMeanRows(const ModelSpec& stored, WeightReader read);

}  // namespace zerod

#endif  // ZEROD_MODELS_HF_ADDED_TOKENS_H_
