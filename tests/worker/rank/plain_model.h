// The reference for the built-in models: their textbook formulas, with full logits and a full
// attention matrix, one row at a time. It shares no code with them.

#ifndef ZEROD_TESTS_WORKER_RANK_PLAIN_MODEL_H_
#define ZEROD_TESTS_WORKER_RANK_PLAIN_MODEL_H_

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>

#include "models/spec/model_spec.h"

namespace zerod {

using NamedWeights = std::map<std::string, at::Tensor>;

// In fp32, as leaves that require gradients.
NamedWeights ReadWeights(const std::filesystem::path& model_dir);

// [tokens] to [tokens, vocabulary].
at::Tensor PlainLogits(const ModelSpec& spec, const NamedWeights& weights, const at::Tensor& ids);

}  // namespace zerod

#endif  // ZEROD_TESTS_WORKER_RANK_PLAIN_MODEL_H_
