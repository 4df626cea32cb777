#include "models/spec/architectures.h"

#include <algorithm>

#include "absl/base/no_destructor.h"
#include "models/spec/family_configs.h"

namespace zerod {

std::span<const Architecture> Architectures() {
  using enum LayerRole;
  using Biases = LlamaVariant::Biases;
  using Windows = LlamaVariant::Windows;

  static const absl::NoDestructor<Family> gpt2(Family{.body = "transformer",
                                                      .embedding = "wte",
                                                      .positions = "wpe",
                                                      .blocks = "h",
                                                      .final_norm = "ln_f",
                                                      .block = {{kAttentionNorm, "ln_1"},
                                                                {kQkv, "attn.c_attn"},
                                                                {kAttentionOut, "attn.c_proj"},
                                                                {kMlpNorm, "ln_2"},
                                                                {kUp, "mlp.c_fc"},
                                                                {kDown, "mlp.c_proj"}},
                                                      .lora_targets = {"c_attn"},
                                                      .layer_norm = true,
                                                      .transposed = true,
                                                      .scaled_init = true});

  static const absl::NoDestructor<Family> llama(
      Family{.body = "model",
             .embedding = "embed_tokens",
             .blocks = "layers",
             .final_norm = "norm",
             .block = {{kQuery, "self_attn.q_proj"},
                       {kKey, "self_attn.k_proj"},
                       {kValue, "self_attn.v_proj"},
                       {kAttentionOut, "self_attn.o_proj"},
                       {kQueryNorm, "self_attn.q_norm"},
                       {kKeyNorm, "self_attn.k_norm"},
                       {kGate, "mlp.gate_proj"},
                       {kUp, "mlp.up_proj"},
                       {kDown, "mlp.down_proj"},
                       {kAttentionNorm, "input_layernorm"},
                       {kMlpNorm, "post_attention_layernorm"}},
             .lora_targets = {"q_proj", "v_proj"}});

  static const absl::NoDestructor<Family> gemma(
      Family{.body = "model",
             .embedding = "embed_tokens",
             .blocks = "layers",
             .final_norm = "norm",
             .block = {{kQuery, "self_attn.q_proj"},
                       {kKey, "self_attn.k_proj"},
                       {kValue, "self_attn.v_proj"},
                       {kAttentionOut, "self_attn.o_proj"},
                       {kQueryNorm, "self_attn.q_norm"},
                       {kKeyNorm, "self_attn.k_norm"},
                       {kGate, "mlp.gate_proj"},
                       {kUp, "mlp.up_proj"},
                       {kDown, "mlp.down_proj"},
                       {kAttentionNorm, "input_layernorm"},
                       {kAttentionOutNorm, "post_attention_layernorm"},
                       {kMlpNorm, "pre_feedforward_layernorm"},
                       {kMlpOutNorm, "post_feedforward_layernorm"}},
             .lora_targets = {"q_proj", "v_proj"},
             .norm_offset = 1,
             .scaled_embedding = true});

  static const Architecture kTable[] = {
      {"gpt2", "GPT2LMHeadModel", "GPT2Model", *gpt2, ReadGpt2, "GPT2Tokenizer"},
      {"llama", "LlamaForCausalLM", "LlamaModel", *llama,
       [](ModelConfigReader& in, ModelSpec& spec) {
         ReadLlama(in, spec,
                   {.vocab = 32000,
                    .intermediate = 11008,
                    .max_positions = 2048,
                    .eos_token = 2,
                    .biases = Biases::kAllByKey});
       }},
      {"mistral", "MistralForCausalLM", "MistralModel", *llama,
       [](ModelConfigReader& in, ModelSpec& spec) {
         ReadLlama(in, spec,
                   {.vocab = 32000,
                    .intermediate = 14336,
                    .max_positions = 131072,
                    .kv_heads = 8,
                    .eos_token = 2,
                    .windows = Windows::kAllLayers});
       },
       /*tokenizer_class=*/"", /*overrides_tokenizer_class=*/true},
      {"qwen2", "Qwen2ForCausalLM", "Qwen2Model", *llama,
       [](ModelConfigReader& in, ModelSpec& spec) {
         ReadLlama(in, spec,
                   {.vocab = 151936,
                    .intermediate = 22016,
                    .max_positions = 32768,
                    .kv_heads = 32,
                    .biases = Biases::kQkv,
                    .windows = Windows::kUpperLayers});
       },
       "Qwen2Tokenizer"},
      {"qwen3", "Qwen3ForCausalLM", "Qwen3Model", *llama,
       [](ModelConfigReader& in, ModelSpec& spec) {
         ReadLlama(in, spec,
                   {.vocab = 151936,
                    .intermediate = 22016,
                    .max_positions = 32768,
                    .kv_heads = 32,
                    .head_dim = 128,
                    .biases = Biases::kAttentionByKey,
                    .windows = Windows::kUpperLayers,
                    .qk_norm = true});
       },
       "Qwen2Tokenizer"},
      {"gemma3_text", "Gemma3ForCausalLM", "Gemma3TextModel", *gemma, ReadGemma3, "GemmaTokenizer"},
  };
  return kTable;
}

const Architecture* FindArchitecture(std::string_view model_type) {
  const auto found = std::ranges::find(Architectures(), model_type, &Architecture::model_type);
  return found == Architectures().end() ? nullptr : &*found;
}

}  // namespace zerod
