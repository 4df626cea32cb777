#include "core/model_spec.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/flat_json.h"
#include "core/status_macros.h"

namespace zerod {
namespace {

using Activation = ModelSpec::Activation;
using Kind = JsonLeaf::Kind;

// Far above any model, and low enough that no count of parameters overflows.
constexpr int64_t kMaxWidth = int64_t{1} << 22;
constexpr int64_t kMaxPositions = int64_t{1} << 31;
constexpr int64_t kMaxLayers = 4096;
constexpr double kMaxFloat = 1e38;

// Reads config.json. A null counts as missing. After a fault, which status() keeps, a read gives
// its fallback.
class Reader {
 public:
  explicit Reader(FlatJson values) : values_(std::move(values)) {}

  const absl::Status& status() const { return status_; }
  bool HasSection(std::string_view key) const { return zerod::HasSection(values_, key); }
  bool HasKey(std::string_view key) const { return values_.contains(key); }
  const JsonLeaf* Find(std::string_view key) const {
    const JsonLeaf* leaf = FindLeaf(values_, key);
    return leaf != nullptr && leaf->kind != Kind::kNull ? leaf : nullptr;
  }

  void Fail(std::string_view key, std::string_view problem) {
    const JsonLeaf* leaf = Find(key);
    status_.Update(absl::InvalidArgumentError(
        absl::StrCat("config.json: ", key, leaf != nullptr ? absl::StrCat(" = ", leaf->text) : "",
                     " ", problem)));
  }

  int64_t Size(std::string_view key, int64_t fallback, int64_t max = kMaxWidth) {
    const JsonLeaf* leaf = Find(key);
    if (leaf == nullptr) return fallback;
    if (leaf->is_whole() && leaf->whole() >= 1 && leaf->whole() <= max) return leaf->whole();
    Fail(key, absl::StrCat("must be a whole number from 1 to ", max));
    return fallback;
  }

  double Number(std::string_view key, double fallback, double max = kMaxFloat) {
    const JsonLeaf* leaf = Find(key);
    if (leaf == nullptr) return fallback;
    if (leaf->kind == Kind::kNumber && leaf->number >= 0 && leaf->number <= max) {
      return leaf->number;
    }
    Fail(key, absl::StrCat("must be a number from 0 to ", max));
    return fallback;
  }

  double Dropout(std::string_view key, double fallback) {
    const double probability = Number(key, fallback, 1);
    if (probability == 1) Fail(key, "must be below 1");
    return probability;
  }

  bool Flag(std::string_view key, bool fallback) {
    const JsonLeaf* leaf = Find(key);
    if (leaf == nullptr) return fallback;
    if (leaf->kind != Kind::kBool) Fail(key, "must be true or false");
    return leaf->is_true();
  }

  // Of a list, the first. Here a null means that there is no such token.
  std::optional<int64_t> Token(std::string_view key, std::optional<int64_t> fallback) {
    const JsonLeaf* leaf = Find(key);
    if (leaf == nullptr) return HasKey(key) ? std::nullopt : fallback;
    if (leaf->kind == Kind::kList) {
      if (leaf->items.empty()) return std::nullopt;
      leaf = &leaf->items.front();
    }
    if (!leaf->is_whole()) Fail(key, "must be a token's number");
    return leaf->whole();
  }

 private:
  FlatJson values_;
  absl::Status status_;
};

Activation ReadActivation(Reader& in, std::string_view key, Activation fallback) {
  const JsonLeaf* leaf = in.Find(key);
  if (leaf == nullptr) return fallback;
  const std::string& name = leaf->string;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") {
    return Activation::kGeluTanh;
  }
  if (name == "gelu") return Activation::kGelu;
  if (name == "relu") return Activation::kRelu;
  if (name == "silu" || name == "swish") return Activation::kSilu;
  in.Fail(key, "is not supported: zerod has gelu, gelu_new, relu and silu");
  return fallback;
}

void RequireArchitecture(Reader& in, std::initializer_list<std::string_view> names) {
  const JsonLeaf* list = in.Find("architectures");
  if (list == nullptr) return;
  for (const JsonLeaf& item : list->items) {
    if (std::ranges::find(names, item.string) != names.end()) continue;
    in.Fail("architectures", absl::StrCat("is not supported: zerod trains ", *names.begin()));
  }
}

void ReadGpt2(Reader& in, ModelSpec& spec) {
  RequireArchitecture(in, {"GPT2LMHeadModel", "GPT2Model"});
  spec.family = ModelSpec::Family::kGpt2;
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
  spec.scale_attention = in.Flag("scale_attn_weights", true);
  spec.scale_attention_by_layer = in.Flag("scale_attn_by_inverse_layer_idx", false);
  spec.eos_token = in.Token("eos_token_id", 50256);
  spec.pad_token = in.Token("pad_token_id", std::nullopt);
}

// transformers 4 writes rope_theta and rope_scaling, and 5 writes both into rope_parameters.
double ReadRopeTheta(Reader& in) {
  const std::string section = in.HasSection("rope_scaling") ? "rope_scaling." : "rope_parameters.";
  for (const std::string& key : {section + "rope_type", section + "type"}) {
    if (const JsonLeaf* type = in.Find(key); type != nullptr && type->string != "default") {
      in.Fail(key, "is not supported: zerod's rotary embedding has no scaling");
    }
  }
  for (const std::string& prefix : {section, std::string()}) {
    if (const std::string key = prefix + "partial_rotary_factor"; in.Number(key, 1) != 1) {
      in.Fail(key, "is not supported: zerod rotates the whole of a head");
    }
  }
  const std::string key = in.Find(section + "rope_theta") ? section + "rope_theta" : "rope_theta";
  const double theta = in.Number(key, 10000);
  if (theta == 0) in.Fail(key, "must be above 0");
  return theta;
}

void ReadLlama(Reader& in, ModelSpec& spec) {
  RequireArchitecture(in, {"LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"});
  spec.family = ModelSpec::Family::kLlama;
  spec.vocab = in.Size("vocab_size", 32000);
  spec.max_positions = in.Size("max_position_embeddings", 2048, kMaxPositions);
  spec.hidden = in.Size("hidden_size", 4096);
  spec.intermediate = in.Size("intermediate_size", 11008);
  spec.layers = in.Size("num_hidden_layers", 32, kMaxLayers);
  spec.heads = in.Size("num_attention_heads", 32);
  spec.kv_heads = in.Size("num_key_value_heads", spec.heads);
  spec.head_dim = in.Size("head_dim", spec.hidden / spec.heads, kMaxWidth / spec.heads);
  if (!in.Find("head_dim") && spec.hidden % spec.heads != 0) {
    in.Fail("num_attention_heads", absl::StrCat("must divide the hidden size, ", spec.hidden));
  }
  if (spec.heads % spec.kv_heads != 0) {
    in.Fail("num_key_value_heads", absl::StrCat("must divide the ", spec.heads, " heads"));
  }
  if (spec.head_dim % 2 != 0) {
    in.Fail("head_dim", absl::StrCat("must be even for the rotary embedding, not ", spec.head_dim));
  }
  spec.activation = ReadActivation(in, "hidden_act", Activation::kSilu);
  spec.norm_eps = in.Number("rms_norm_eps", 1e-6);
  spec.tied_head = in.Flag("tie_word_embeddings", false);
  spec.attention_dropout = in.Dropout("attention_dropout", 0);
  spec.rope_theta = ReadRopeTheta(in);
  spec.attention_bias = in.Flag("attention_bias", false);
  spec.mlp_bias = in.Flag("mlp_bias", false);
  spec.eos_token = in.Token("eos_token_id", 2);
  spec.pad_token = in.Token("pad_token_id", std::nullopt);
  if (!spec.pad_token) return;
  // It is an index of torch.nn.Embedding's, where -1 is the last row.
  if (*spec.pad_token < 0) *spec.pad_token += spec.vocab;
  if (*spec.pad_token < 0 || *spec.pad_token >= spec.vocab) {
    in.Fail("pad_token_id", absl::StrCat("is outside the vocabulary of ", spec.vocab));
  }
}

void RefuseSharedOptions(Reader& in) {
  if (in.Flag("add_cross_attention", false)) {
    in.Fail("add_cross_attention", "is not supported: zerod's models have no encoder");
  }
  if (!in.Flag("is_causal", true)) in.Fail("is_causal", "is not supported: attention is causal");
  for (const auto& [section, problem] :
       {std::pair{"quantization_config", "is not supported: use the model before quantizing"},
        std::pair{"pruned_heads", "is not supported: use the model before pruning"},
        std::pair{"auto_map", "is not supported: zerod cannot run a model's own Python code"}}) {
    if (in.HasSection(section)) in.Fail(section, problem);
  }
}

}  // namespace

absl::StatusOr<ModelSpec> ParseModelSpec(std::string_view config_json) {
  absl::StatusOr<FlatJson> values = FlattenJson(config_json);
  if (!values.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("config.json ", values.status().message()));
  }
  Reader in(*std::move(values));
  ModelSpec spec;
  const JsonLeaf* type = in.Find("model_type");
  if (type != nullptr && type->string == "gpt2") {
    ReadGpt2(in, spec);
  } else if (type != nullptr && type->string == "llama") {
    ReadLlama(in, spec);
  } else {
    in.Fail("model_type", absl::StrCat(type != nullptr ? "is not supported" : "is missing",
                                       R"(: zerod trains "gpt2" and "llama")"));
  }
  RefuseSharedOptions(in);
  spec.init_std = in.Number("initializer_range", spec.init_std);
  ZEROD_RETURN_IF_ERROR(in.status());
  // Small models often keep the token numbers of the full-size one.
  for (std::optional<int64_t>* token : {&spec.eos_token, &spec.pad_token}) {
    if (*token && (**token < 0 || **token >= spec.vocab)) token->reset();
  }
  return spec;
}

}  // namespace zerod
