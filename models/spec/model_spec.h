// A model's shape, from its Hugging Face config.json.

#ifndef ZEROD_MODELS_SPEC_MODEL_SPEC_H_
#define ZEROD_MODELS_SPEC_MODEL_SPEC_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/bucket_plan.h"
#include "core/shape.h"
#include "models/spec/architectures.h"

namespace zerod {

struct ParameterSpec {
  std::string name;  // As transformers saves the causal language model, with its prefix.
  std::vector<int64_t> shape;
  // From scratch, the values are normal with this mean and deviation (0: a constant).
  double init_mean = 0;
  double init_std = 0;
  int unit = kRootUnit;

  int64_t numel() const { return ElementsOfShape(shape); }
};

// What transformers says of a module that is not built in.
struct ModelOutline {
  struct Linear {
    std::string name;
    int64_t in = 0;
    int64_t out = 0;
    int unit = kRootUnit;
  };

  std::vector<ParameterSpec> parameters;  // Its units are those from 1 to ModelSpec::layers.
  std::vector<Linear> linears;            // But for the output layer.
  std::vector<std::string> lora_targets;  // PEFT's defaults.
  std::string embedding;                  // The names of two modules.
  std::string head;
  int64_t kept_elements = 0;          // That backward needs of one token in one unit.
  bool keeps_examples_apart = false;  // When they are packed into one row.
};

struct ModelSpec {
  enum class Activation { kGeluTanh, kGelu, kRelu, kSilu };

  const Family* family = &Architectures().front().family;
  std::string architecture;  // transformers' class, such as Qwen2ForCausalLM.
  int64_t vocab = 0;
  int64_t max_positions = 0;  // With those that scaling the rotary embedding adds.
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  Activation activation = Activation::kGeluTanh;
  double norm_eps = 0;
  bool tied_head = true;
  double init_std = 0.02;
  double embedding_dropout = 0;
  double attention_dropout = 0;
  double residual_dropout = 0;
  std::optional<int64_t> eos_token;
  std::optional<int64_t> pad_token;
  std::optional<int64_t> padding_row;  // Of the embedding. The lookup gives it no gradient.
  bool scale_attention = true;
  double attention_width = 0;  // Scores are divided by its root. 0: head_dim.
  bool scale_attention_by_layer = false;

  double rope_theta = 10000;
  // What scaling multiplies each of a head's head_dim / 2 frequencies by, and the rotated vectors.
  std::vector<double> rope_scales;
  double rope_gain = 1;
  std::optional<double> window_rope_theta;  // If set, layers with a window use it, unscaled.
  // For each layer, how many tokens a query sees, its own among them. 0: all.
  std::vector<int64_t> windows;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;  // An RMSNorm on each head of the queries and keys.

  bool stored_in_nf4 = false;  // Every linear layer of the blocks is, by bitsandbytes.

  // The rest is not from the config.
  bool has_16_bit_weights = false;   // LoRA in fp32 then holds the matrices in that type.
  std::set<int32_t> trained_tokens;  // See BuiltInSpec.
  // If set, it replaces `family`, and of the above only the sizes and the tokens count.
  std::shared_ptr<const ModelOutline> outline;
};

// InvalidArgument names the key that is wrong, and Unimplemented what is not built in.
absl::StatusOr<ModelSpec> ParseModelSpec(std::string_view config_json);

// A layer that each block has.
struct BlockLayer {
  LayerRole role;
  std::string name;
  int64_t in = 0;  // 0 for a norm.
  int64_t out = 0;
  bool bias = false;

  bool is_norm() const { return in == 0; }
};

std::vector<BlockLayer> ListBlockLayers(const ModelSpec& spec);
// Such as "model.layers.3".
std::string BlockName(const ModelSpec& spec, int64_t block);

// The blocks are the units 1 to ModelSpec::layers. An untied embedding and output layer follow.
constexpr int UnitOfBlock(int64_t block) { return static_cast<int>(block) + 1; }

// Every parameter of the model. A tied head is not listed.
std::vector<ParameterSpec> ListParameters(const ModelSpec& spec);
// The modules whose weight has a row for each token: the embedding, and an untied output layer.
std::vector<std::string> TokenTables(const ModelSpec& spec);
std::string HeadName(const ModelSpec& spec);
int64_t CountParameters(const ModelSpec& spec);

}  // namespace zerod

#endif  // ZEROD_MODELS_SPEC_MODEL_SPEC_H_
