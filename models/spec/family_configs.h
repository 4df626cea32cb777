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
  enum class Windows { kNone, kAllLayers, kUpperLayers, kInterleaved };

  int64_t vocab = 0;
  int64_t intermediate = 0;
  int64_t max_positions = 0;
  int64_t hidden = 4096;
  int64_t layers = 32;
  int64_t heads = 32;
  std::optional<int64_t> kv_heads;
  std::optional<int64_t> head_dim;
  std::optional<int64_t> eos_token;
  std::optional<int64_t> pad_token;
  bool tied_head = false;
  const char* activation_key = "hidden_act";
  ModelSpec::Activation activation = ModelSpec::Activation::kSilu;
  Biases biases = Biases::kNone;
  Windows windows = Windows::kNone;
  bool qk_norm = false;
};

void ReadGpt2(ModelConfigReader& in, ModelSpec& spec);
void ReadLlama(ModelConfigReader& in, ModelSpec& spec, const LlamaVariant& variant);
void ReadGemma3(ModelConfigReader& in, ModelSpec& spec);

}  // namespace zerod

#endif  // ZEROD_MODELS_SPEC_FAMILY_CONFIGS_H_
