// How each family's config.json is read.

#ifndef ZEROD_MODELS_SPEC_FAMILY_CONFIGS_H_
#define ZEROD_MODELS_SPEC_FAMILY_CONFIGS_H_

#include <cstdint>
#include <optional>

#include "models/spec/config_reader.h"
#include "models/spec/model_spec.h"

namespace zerod {

// How a relative of Llama differs from it, with the defaults of its config class in transformers.
struct LlamaVariant {
  enum class Biases { kNone, kQkv, kAttentionByKey, kAllByKey };
  enum class Windows { kNone, kAllLayers, kUpperLayers };

  int64_t vocab = 0;
  int64_t intermediate = 0;
  int64_t max_positions = 0;
  std::optional<int64_t> kv_heads;
  std::optional<int64_t> head_dim;
  std::optional<int64_t> eos_token;
  Biases biases = Biases::kNone;
  Windows windows = Windows::kNone;
  bool qk_norm = false;
};

void ReadGpt2(ModelConfigReader& in, ModelSpec& spec);
void ReadLlama(ModelConfigReader& in, ModelSpec& spec, const LlamaVariant& variant);

}  // namespace zerod

#endif  // ZEROD_MODELS_SPEC_FAMILY_CONFIGS_H_
