#include "models/spec/family_configs.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "models/spec/rope_config.h"

namespace zerod {
namespace {

using Activation = ModelSpec::Activation;

Activation ReadActivation(ModelConfigReader& in, std::string_view key, Activation fallback) {
  const JsonLeaf* leaf = in.Find(key);
  if (leaf == nullptr) return fallback;
  const std::string& name = leaf->string;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") {
    return Activation::kGeluTanh;
  }
  if (name == "gelu") return Activation::kGelu;
  if (name == "relu") return Activation::kRelu;
  if (name == "silu" || name == "swish") return Activation::kSilu;
  in.Lack(key, "zerod has gelu, gelu_new, relu and silu");
  return fallback;
}

// layer_types, where there is one, says which layers have the window.
void ApplyLayerTypes(ModelConfigReader& in, int64_t window, ModelSpec& spec) {
  const JsonLeaf* types = in.Find("layer_types");
  if (types == nullptr) return;
  if (std::ssize(types->items) != spec.layers) {
    in.Fail("layer_types", absl::StrCat("must list the ", spec.layers, " layers"));
    return;
  }
  for (size_t layer = 0; layer < types->items.size(); ++layer) {
    const std::string& type = types->items[layer].string;
    const bool slides = type == "sliding_attention";
    if (!slides && type != "full_attention") {
      in.Lack("layer_types", "zerod has full_attention and sliding_attention");
    } else if (slides && window == 0) {
      in.Fail("layer_types", "has sliding_attention, but the config turns on no sliding_window");
    }
    spec.windows[layer] = slides ? window : 0;
  }
}

void ReadWindows(ModelConfigReader& in, LlamaVariant::Windows kind, ModelSpec& spec) {
  spec.windows.assign(spec.layers, 0);
  if (kind == LlamaVariant::Windows::kNone) return;
  const bool upper = kind == LlamaVariant::Windows::kUpperLayers;
  const bool is_null = in.HasKey("sliding_window") && in.Find("sliding_window") == nullptr;
  const bool is_on = !is_null && (!upper || in.Flag("use_sliding_window", false));
  const int64_t window = is_on ? in.Size("sliding_window", 4096, kMaxPositions) : 0;
  const double first = upper ? in.Number("max_window_layers", 28) : 0;
  // The last of so many layers sees all tokens.
  const int64_t period = kind == LlamaVariant::Windows::kInterleaved
                             ? in.Size("sliding_window_pattern", 6)
                             : kMaxLayers + 1;
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    if (static_cast<double>(layer) >= first && (layer + 1) % period != 0)
      spec.windows[layer] = window;
  }
  ApplyLayerTypes(in, window, spec);
}

void ReadBiases(ModelConfigReader& in, LlamaVariant::Biases kind, ModelSpec& spec) {
  using enum LlamaVariant::Biases;
  spec.attention_out_bias =
      (kind == kAttentionByKey || kind == kAllByKey) && in.Flag("attention_bias", false);
  spec.qkv_bias = kind == kQkv || spec.attention_out_bias;
  spec.mlp_bias = kind == kAllByKey && in.Flag("mlp_bias", false);
}

}  // namespace

void ReadGpt2(ModelConfigReader& in, ModelSpec& spec) {
  spec.vocab = in.Size("vocab_size", 50257);
  // transformers lets the names that all models share override GPT-2's own.
  spec.max_positions = in.Size("max_position_embeddings",
                               in.Size("n_positions", 1024, kMaxPositions), kMaxPositions);
  spec.hidden = in.Size("hidden_size", in.Size("n_embd", 768));
  spec.layers = in.Size("num_hidden_layers", in.Size("n_layer", 12, kMaxLayers), kMaxLayers);
  spec.heads = spec.kv_heads = in.Size("num_attention_heads", in.Size("n_head", 12));
  spec.head_dim = spec.hidden / spec.heads;
  if (spec.hidden % spec.heads != 0) {
    in.Fail("n_head", absl::StrCat("must divide the hidden size, ", spec.hidden));
  }
  spec.intermediate = in.Size("n_inner", 4 * spec.hidden);
  spec.activation = ReadActivation(in, "activation_function", Activation::kGeluTanh);
  spec.norm_eps = in.Number("layer_norm_epsilon", 1e-5);
  spec.tied_head = in.Flag("tie_word_embeddings", true);
  spec.embedding_dropout = in.Dropout("embd_pdrop", 0.1);
  spec.attention_dropout = in.Dropout("attn_pdrop", 0.1);
  spec.residual_dropout = in.Dropout("resid_pdrop", 0.1);
  spec.windows.assign(spec.layers, 0);
  spec.qkv_bias = spec.attention_out_bias = spec.mlp_bias = true;
  spec.scale_attention = in.Flag("scale_attn_weights", true);
  spec.scale_attention_by_layer = in.Flag("scale_attn_by_inverse_layer_idx", false);
  spec.eos_token = in.Token("eos_token_id", 50256);
  spec.pad_token = in.Token("pad_token_id", std::nullopt);
}

void ReadLlama(ModelConfigReader& in, ModelSpec& spec, const LlamaVariant& variant) {
  spec.vocab = in.Size("vocab_size", variant.vocab);
  spec.max_positions = in.Size("max_position_embeddings", variant.max_positions, kMaxPositions);
  spec.hidden = in.Size("hidden_size", variant.hidden);
  spec.intermediate = in.Size("intermediate_size", variant.intermediate);
  spec.layers = in.Size("num_hidden_layers", variant.layers, kMaxLayers);
  spec.heads = in.Size("num_attention_heads", variant.heads);
  // A null means one for each query head, whatever the default.
  spec.kv_heads = in.Size("num_key_value_heads", in.HasKey("num_key_value_heads")
                                                     ? spec.heads
                                                     : variant.kv_heads.value_or(spec.heads));
  spec.head_dim = in.Size("head_dim", variant.head_dim.value_or(spec.hidden / spec.heads),
                          kMaxWidth / spec.heads);
  if (!in.Find("head_dim") && !variant.head_dim && spec.hidden % spec.heads != 0) {
    in.Fail("num_attention_heads", absl::StrCat("must divide the hidden size, ", spec.hidden));
  }
  if (spec.heads * spec.head_dim > kMaxWidth) {
    in.Fail("num_attention_heads", absl::StrCat("times head_dim must be at most ", kMaxWidth));
  }
  if (spec.heads % spec.kv_heads != 0) {
    in.Fail("num_key_value_heads", absl::StrCat("must divide the ", spec.heads, " heads"));
  }
  if (spec.head_dim % 2 != 0) {
    in.Fail("head_dim", absl::StrCat("must be even for the rotary embedding, not ", spec.head_dim));
  }
  spec.activation = ReadActivation(in, variant.activation_key, variant.activation);
  spec.norm_eps = in.Number("rms_norm_eps", 1e-6);
  spec.tied_head = in.Flag("tie_word_embeddings", variant.tied_head);
  spec.attention_dropout = in.Dropout("attention_dropout", 0);
  if (variant.windows == LlamaVariant::Windows::kInterleaved) {
    ReadTwoRopes(in, spec);
  } else {
    ReadRope(in, spec);
  }
  ReadWindows(in, variant.windows, spec);
  ReadBiases(in, variant.biases, spec);
  spec.qk_norm = variant.qk_norm;
  spec.eos_token = in.Token("eos_token_id", variant.eos_token);
  spec.pad_token = in.Token("pad_token_id", variant.pad_token);
  if (!spec.pad_token) return;
  // It is an index of torch.nn.Embedding's, where -1 is the last row.
  if (*spec.pad_token < 0) *spec.pad_token += spec.vocab;
  if (*spec.pad_token < 0 || *spec.pad_token >= spec.vocab) {
    in.Fail("pad_token_id", absl::StrCat("is outside the vocabulary of ", spec.vocab));
  }
  spec.padding_row = spec.pad_token;
}

void ReadGemma3(ModelConfigReader& in, ModelSpec& spec) {
  ReadLlama(in, spec,
            {.vocab = 262208,
             .intermediate = 9216,
             .max_positions = 131072,
             .hidden = 2304,
             .layers = 26,
             .heads = 8,
             .kv_heads = 4,
             .head_dim = 256,
             .eos_token = 1,
             .pad_token = 0,
             .tied_head = true,
             .activation_key = "hidden_activation",
             .activation = Activation::kGeluTanh,
             .biases = LlamaVariant::Biases::kAttentionByKey,
             .windows = LlamaVariant::Windows::kInterleaved,
             .qk_norm = true});
  spec.attention_width = in.Positive("query_pre_attn_scalar", 256);
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (in.Find(key) != nullptr) in.Lack(key, "zerod caps no logits");
  }
  if (in.Flag("use_bidirectional_attention", false)) {
    in.Fail("use_bidirectional_attention", "is not supported: attention is causal");
  }
}

}  // namespace zerod
