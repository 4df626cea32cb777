#include "core/model_spec.h"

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

TEST(ModelSpec, SpecialTokensAreInsideTheVocabulary) {
  EXPECT_FALSE(Must(Parse("gpt2", R"("vocab_size": 100)")).eos_token);
  EXPECT_FALSE(Must(Parse("llama", R"("eos_token_id": null)")).eos_token);
  EXPECT_EQ(Must(Parse("llama", R"("eos_token_id": [7, 8])")).eos_token, 7);
  EXPECT_EQ(Must(Parse("llama", R"("pad_token_id": -1)")).pad_token, 31999);
}

TEST(ModelSpec, RefusesByNameWhatItCannotExpress) {
  struct Case {
    std::string type, members, named;
  };
  for (const auto& [type, members, named] : std::vector<Case>{
           {"mistral", "", "mistral"},
           {"gpt2", R"("architectures": ["GPT2ForTokenClassification"])", "TokenClassification"},
           {"gpt2", R"("add_cross_attention": true)", "add_cross_attention"},
           {"gpt2", R"("activation_function": "mish")", "mish"},
           {"gpt2", R"("pruned_heads": {"0": [1]})", "pruned_heads"},
           {"llama", R"("rope_scaling": {"type": "linear", "factor": 2})", "rope_scaling"},
           {"llama", R"("rope_scaling": {"rope_type": "llama3"})", "llama3"},
           {"llama", R"("rope_parameters": {"rope_type": "yarn"})", "yarn"},
           {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
           {"llama", R"("quantization_config": {"bits": 4})", "quantization_config"},
           {"llama", R"("auto_map": {"AutoModel": "own.Model"})", "auto_map"},
           {"llama", R"("is_causal": false)", "is_causal"}}) {
    EXPECT_TRUE(IsRefused(Parse(type, members), {named, "is not supported"}));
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
