#include "models/spec/lora_layout.h"

#include "core/lora_targets.h"
#include "tests/core/support.h"

namespace zerod {
namespace {

using Names = std::vector<std::string>;

ModelSpec Default(const std::string& type) {
  return Must(ParseModelSpec(R"({"model_type": ")" + type + R"("})"));
}

absl::StatusOr<std::vector<LoraLayer>> Layers(const std::string& type, const Names& targets) {
  return ListLoraLayers(Default(type), {.rank = 8, .target_modules = targets});
}

TEST(LoraLayout, CountsWhatPeftTrains) {
  EXPECT_EQ(Must(CountAdapterParameters(Default("gpt2"), {})), 0);
  EXPECT_EQ(Must(CountAdapterParameters(Default("gpt2"), {.rank = 8})), 294'912);
  EXPECT_EQ(Must(CountAdapterParameters(Default("llama"), {.rank = 8})), 4'194'304);
  EXPECT_EQ(
      Must(CountAdapterParameters(Default("llama"), {.rank = 8, .target_modules = {"all-linear"}})),
      19'988'480);
}

TEST(LoraLayout, Gpt2sFactorsAreThoseOfALinearLayer) {
  const LoraLayer layer = Must(Layers("gpt2", {"c_fc"})).front();
  EXPECT_EQ(layer.a.name, "transformer.h.0.mlp.c_fc.lora_A.weight");
  EXPECT_EQ(layer.a.shape, (std::vector<int64_t>{8, 768}));
  EXPECT_EQ(layer.b.shape, (std::vector<int64_t>{3072, 8}));
}

TEST(LoraLayout, ATargetIsWholeComponentsOrAnExpression) {
  const Names layers = {"h.1.attn.out", "h.1.mlp.out", "h.11.attn.out", "h.11.mlp.dropout"};
  EXPECT_EQ(Must(MatchLoraTargets(layers, {"out"})), Names(layers.begin(), layers.end() - 1));
  EXPECT_EQ(Must(MatchLoraTargets(layers, {"1.attn.out", "h.1.attn.out"})), Names{layers[0]});
  EXPECT_EQ(Must(MatchLoraTargets(layers, {R"((?!.*attn)h\.1\..*)"})), Names{layers[1]});
  // An expression must match all of a name, by any of its alternatives.
  EXPECT_EQ(Must(MatchLoraTargets(layers, {R"(h\.1|h\.11.*?p\.dropout)"})), Names{layers[3]});
}

TEST(LoraLayout, ATargetThatMatchesNothingIsNamed) {
  EXPECT_TRUE(IsRefused(Layers("llama", {"q_proj", "c_attn"}), {"'c_attn'", "k_proj"}));
  EXPECT_TRUE(IsRefused(Layers("llama", {"lm_head"}), {"'lm_head'"}));
  EXPECT_TRUE(IsRefused(Layers("llama", {"(q_proj"}), {"regular expression"}));
}

}  // namespace
}  // namespace zerod
