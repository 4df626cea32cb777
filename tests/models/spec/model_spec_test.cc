#include "models/spec/model_spec.h"

#include "absl/strings/match.h"
#include "tests/core/support.h"

namespace zerod {
namespace {

absl::StatusOr<ModelSpec> Parse(const std::string& type, const std::string& members = "") {
  return ParseModelSpec(R"({"model_type": ")" + type + (members.empty() ? "\"" : "\", ") + members +
                        "}");
}

TEST(ModelSpec, ListsTheParametersThatTransformersBuilds) {
  for (const FlatJson& reference : ReadReferences("models")) {
    const auto list = ListParameters(Must(ParseModelSpec(reference.at("config").string)));
    const std::vector<JsonLeaf>& built = reference.at("parameters").items;
    ASSERT_EQ(list.size(), built.size());
    for (size_t i = 0; i < list.size(); ++i) {
      const std::vector<JsonLeaf>& fields = built[i].items;
      SCOPED_TRACE(fields[0].string);
      std::vector<int64_t> shape;
      for (const JsonLeaf& size : fields[1].items) shape.push_back(size.whole());
      EXPECT_EQ(list[i].name, fields[0].string);
      EXPECT_EQ(list[i].shape, shape);
      // The reference has the mean and deviation of one draw of thousands of values.
      EXPECT_NEAR(list[i].init_mean, fields[2].number, 0.1 * list[i].init_std);
      EXPECT_NEAR(list[i].init_std, fields[3].number, 0.05 * list[i].init_std);
    }
  }
}

TEST(ModelSpec, TheDefaultsAreGpt2SmallAndLlama7B) {
  const ModelSpec gpt2 = Must(Parse("gpt2"));
  EXPECT_EQ(CountParameters(gpt2), 124'439'808);
  EXPECT_EQ(gpt2.head_dim, 64);
  EXPECT_EQ(gpt2.activation, ModelSpec::Activation::kGeluTanh);
  EXPECT_EQ(gpt2.norm_eps, 1e-5);
  EXPECT_EQ(gpt2.residual_dropout, 0.1);
  EXPECT_EQ(gpt2.eos_token, 50256);
  const ModelSpec llama = Must(Parse("llama"));
  EXPECT_EQ(CountParameters(llama), 6'738'415'616);
  EXPECT_EQ(llama.activation, ModelSpec::Activation::kSilu);
  EXPECT_EQ(llama.norm_eps, 1e-6);
  EXPECT_EQ(llama.rope_theta, 10000);
  EXPECT_EQ(llama.attention_dropout + llama.residual_dropout + llama.embedding_dropout, 0);
}

TEST(ModelSpec, ReadsGpt2sOptions) {
  const ModelSpec spec = Must(Parse("gpt2", R"("n_embd": 8, "hidden_size": 24, "n_inner": null,
      "activation_function": "gelu", "embd_pdrop": 0.2, "attn_pdrop": 0.3, "resid_pdrop": 0,
      "scale_attn_weights": false, "scale_attn_by_inverse_layer_idx": true, "pruned_heads": {})"));
  EXPECT_EQ(spec.intermediate, 96);
  EXPECT_EQ(spec.activation, ModelSpec::Activation::kGelu);
  EXPECT_EQ(spec.embedding_dropout, 0.2);
  EXPECT_EQ(spec.attention_dropout, 0.3);
  EXPECT_EQ(spec.residual_dropout, 0);
  EXPECT_TRUE(!spec.scale_attention && spec.scale_attention_by_layer);
}

TEST(ModelSpec, ReadsRopeAsTransformers4And5WriteIt) {
  for (const std::string members :
       {R"("rope_theta": 5e5, "rope_scaling": null)",
        R"("rope_parameters": {"rope_type": "default", "rope_theta": 500000.0})"}) {
    EXPECT_EQ(Must(Parse("llama", members)).rope_theta, 5e5);
  }
}

TEST(ModelSpec, EachVariantHasItsOwnDefaults) {
  const ModelSpec mistral = Must(Parse("mistral", R"("attention_bias": true)"));
  EXPECT_EQ(CountParameters(mistral), 7'241'732'096);
  EXPECT_EQ(mistral.architecture, "MistralForCausalLM");
  EXPECT_EQ(Must(Parse("mistral", R"("num_key_value_heads": null)")).kv_heads, 32);
  const ModelSpec qwen2 = Must(Parse("qwen2"));
  EXPECT_TRUE(qwen2.qkv_bias && !qwen2.attention_out_bias && !qwen2.qk_norm && !qwen2.eos_token);
  const ModelSpec qwen3 = Must(Parse("qwen3", R"("hidden_size": 1000)"));
  EXPECT_TRUE(!qwen3.qkv_bias && qwen3.qk_norm);
  EXPECT_EQ(qwen3.head_dim, 128);
}

TEST(ModelSpec, KnowsWhichLayersHaveAWindow) {
  using Windows = std::vector<int64_t>;
  const auto windows = [](const std::string& type, const std::string& members) {
    return Must(Parse(type, R"("num_hidden_layers": 2, "max_window_layers": 1, )" + members))
        .windows;
  };
  EXPECT_EQ(windows("llama", R"("sliding_window": 5)"), (Windows{0, 0}));
  EXPECT_EQ(windows("mistral", R"("use_cache": true)"), (Windows{4096, 4096}));
  EXPECT_EQ(windows("mistral", R"("sliding_window": null)"), (Windows{0, 0}));
  EXPECT_EQ(windows("qwen2", R"("sliding_window": 5)"), (Windows{0, 0}));
  EXPECT_EQ(windows("qwen2", R"("sliding_window": 5, "use_sliding_window": true)"),
            (Windows{0, 5}));
  EXPECT_EQ(windows("qwen3", R"("sliding_window": 5, "use_sliding_window": true,
                                "layer_types": ["sliding_attention", "full_attention"])"),
            (Windows{5, 0}));
}

TEST(ModelSpec, RopeScalingSlowsTheLowFrequencies) {
  const auto scaled = [](const std::string& scaling) {
    return Must(Parse("llama", R"("head_dim": 8, "rope_scaling": {"factor": 4, )" + scaling + "}"));
  };
  using Scales = std::vector<double>;
  EXPECT_EQ(scaled(R"("type": "dynamic")").rope_scales, Scales(4, 1));
  EXPECT_EQ(scaled(R"("type": "dynamic")").max_positions, 2048);
  EXPECT_EQ(scaled(R"("type": "linear")").rope_scales, Scales(4, 0.25));
  EXPECT_EQ(scaled(R"("type": "linear")").max_positions, 8192);
  // Over 2048 positions, the four pairs turn 326, 32.6, 3.26 and 0.33 times.
  const Scales llama3 =
      scaled(R"("rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4)").rope_scales;
  EXPECT_EQ(llama3, (Scales{1, 1, llama3[2], 0.25}));
  EXPECT_NEAR(llama3[2], 0.8149, 1e-4);
  const ModelSpec yarn = scaled(R"("rope_type": "yarn")");
  EXPECT_EQ(yarn.rope_scales, (Scales{1, 1, 0.625, 0.25}));
  EXPECT_NEAR(yarn.rope_gain, 1.1386, 1e-4);
  EXPECT_TRUE(IsRefused(Parse("llama", R"("rope_scaling": {"rope_type": "llama3"})"),
                        {"rope_scaling.factor is missing"}));
}

TEST(ModelSpec, SpecialTokensAreInsideTheVocabulary) {
  EXPECT_FALSE(Must(Parse("gpt2", R"("vocab_size": 100)")).eos_token);
  EXPECT_FALSE(Must(Parse("llama", R"("eos_token_id": null)")).eos_token);
  EXPECT_EQ(Must(Parse("llama", R"("eos_token_id": [7, 8])")).eos_token, 7);
  EXPECT_EQ(Must(Parse("llama", R"("pad_token_id": -1)")).pad_token, 31999);
}

TEST(ModelSpec, RefusesByNameWhatItCannotExpress) {
  struct Case {
    std::string type, members, named;
    bool is_left_to_transformers = true;
  };
  for (const auto& [type, members, named, is_left] : std::vector<Case>{
           {"mixtral", "", "mixtral"},
           {"qwen2", R"("architectures": ["LlamaForCausalLM"])", "Qwen2ForCausalLM", false},
           {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])", "linear_"},
           {"gpt2", R"("architectures": ["GPT2ForTokenClassification"])", "TokenClassification",
            false},
           {"gpt2", R"("add_cross_attention": true)", "add_cross_attention", false},
           {"gpt2", R"("activation_function": "mish")", "mish"},
           {"gpt2", R"("pruned_heads": {"0": [1]})", "pruned_heads", false},
           {"llama", R"("rope_scaling": {"type": "longrope"})", "rope_scaling.type"},
           {"llama", R"("rope_parameters": {"full_attention": {"factor": 2}})", "full_attention"},
           {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
           {"llama", R"("quantization_config": {"bits": 4})", "quantization_config"},
           {"llama", R"("auto_map": {"AutoModel": "own.Model"})", "auto_map"},
           {"llama", R"("is_causal": false)", "is_causal", false}}) {
    const absl::Status status = Parse(type, members).status();
    EXPECT_EQ(status.code(),
              is_left ? absl::StatusCode::kUnimplemented : absl::StatusCode::kInvalidArgument)
        << status;
    EXPECT_TRUE(absl::StrContains(status.message(), named)) << status;
  }
}

TEST(ModelSpec, NamesAValueThatNoModelHas) {
  EXPECT_TRUE(IsRefused(ParseModelSpec("{}"), {"model_type is missing"}));
  EXPECT_TRUE(IsRefused(ParseModelSpec("{"), {"config.json is not valid JSON"}));
  EXPECT_TRUE(IsRefused(Parse("gpt2", R"("n_head": 0)"), {"n_head = 0"}));
  EXPECT_TRUE(IsRefused(Parse("gpt2", R"("n_head": 7)"), {"n_head = 7", "768"}));
  EXPECT_TRUE(IsRefused(Parse("gpt2", R"("n_layer": 1e18)"), {"n_layer"}));
  EXPECT_TRUE(IsRefused(Parse("gpt2", R"("attn_pdrop": 1)"), {"attn_pdrop"}));
  EXPECT_TRUE(IsRefused(Parse("llama", R"("vocab_size": "9")"), {"vocab_size"}));
  EXPECT_TRUE(IsRefused(Parse("llama", R"("num_key_value_heads": 5)"), {"num_key_value_heads"}));
  EXPECT_TRUE(IsRefused(Parse("llama", R"("head_dim": 3)"), {"head_dim", "even"}));
  EXPECT_TRUE(IsRefused(Parse("llama", R"("pad_token_id": 32000)"), {"pad_token_id"}));
}

}  // namespace
}  // namespace zerod
