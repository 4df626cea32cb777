// The table of built-in architectures. All that differs between models is said here, or by a field
// of the ModelSpec that is read from their config.json.

#ifndef ZEROD_MODELS_SPEC_ARCHITECTURES_H_
#define ZEROD_MODELS_SPEC_ARCHITECTURES_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace zerod {

class ModelConfigReader;
struct ModelSpec;

// What a layer of a transformer block does.
enum class LayerRole {
  kAttentionNorm,
  kQkv,  // In place of the next three.
  kQuery,
  kKey,
  kValue,
  kQueryNorm,  // These two are there if ModelSpec::qk_norm says so.
  kKeyNorm,
  kAttentionOut,
  kAttentionOutNorm,  // Optional, like kMlpOutNorm: on a branch's output, before it is added.
  kMlpNorm,
  kGate,  // Optional.
  kUp,
  kDown,
  kMlpOutNorm,
};

// The structure that related architectures share, with transformers' names for its modules.
struct Family {
  struct Layer {
    LayerRole role;
    std::string name;  // In its block.
  };

  std::string body;  // All but the output layer. The next four are in it.
  std::string embedding;
  std::string positions;  // Learned position embeddings. Empty: RoPE.
  std::string blocks;
  std::string final_norm;
  std::vector<Layer> block;               // In the order of named_parameters().
  std::vector<std::string> lora_targets;  // PEFT's defaults.
  bool layer_norm = false;                // With a bias. Otherwise RMSNorm.
  bool transposed = false;                // A linear layer's weight is [in, out].
  // Layers that add to the residual stream start smaller, by the root of their number.
  bool scaled_init = false;
  double norm_offset = 0;         // A norm's scale is its weight plus this.
  bool scaled_embedding = false;  // By the root of its width.
};

struct Architecture {
  std::string_view model_type;
  std::string_view causal_lm;  // transformers' classes.
  std::string_view base_model;
  const Family& family;
  // Fills in the shape and the options, with the defaults of transformers' config class.
  void (*read_config)(ModelConfigReader& in, ModelSpec& spec);
  // transformers' class for a tokenizer that names none. Empty: tokenizer.json is used as it is.
  std::string_view tokenizer_class;
  bool overrides_tokenizer_class = false;  // That holds whatever the tokenizer names.
};

std::span<const Architecture> Architectures();

// Null if that model_type is not built in.
const Architecture* FindArchitecture(std::string_view model_type);

}  // namespace zerod

#endif  // ZEROD_MODELS_SPEC_ARCHITECTURES_H_
