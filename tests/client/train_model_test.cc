// A job uses the model that it was prepared with, whatever happens to that model's folder.

#include <gmock/gmock.h>

#include "tests/client/train_fixture.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

class FixedModelTest : public TrainTest {
 protected:
  // The same model but for one value, far from the start of its tensor.
  static ModelFixture Retuned() {
    ModelFixture model = ModelFixture::Gpt2();
    model.fill = [](const ParameterSpec& parameter, std::span<float> values) {
      FillPseudoRandom(parameter, values);
      if (parameter.name.ends_with("wte.weight")) values.back() *= 1.0001F;
    };
    return model;
  }

  // It begins from a checkpoint unless it is the first in --out, as a recovery would.
  TrainRun Lora(int steps, const std::string& precision, const std::string& commands) const {
    return Train(OnRealRanksAfter(commands, {"--steps", absl::StrCat(steps), "--precision",
                                             precision, "--lora-rank", "2", "--workers", "1"}));
  }

  const fs::path model_ = dir_ / "gpt2";
  const fs::path retuned_ = Retuned().Write(dir_ / "retuned");
};

TEST_F(FixedModelTest, OtherWeightsAreNeverLoaded) {
  const TrainRun run =
      Train(OnRealRanksAfter("cp -l -f retuned/model.safetensors gpt2 || true", {}));
  EXPECT_TRUE(Ended(run, 2, {"no longer has the weights that the job was prepared with"}));
  EXPECT_TRUE(run.metrics.empty());
}

TEST_F(FixedModelTest, TheResultHasTheFilesThatTheJobBeganWith) {
  dir_.Write("gpt2/config.json", "// A comment.\n" + ModelFixture::Gpt2().ConfigJson());
  const std::string tokenizer = ReadFile(model_ / "tokenizer.json").value();
  const std::string edit = "echo '{}' >gpt2/config.json && echo '{}' >gpt2/tokenizer.json";
  fs::copy(model_, dir_ / "copy");
  ASSERT_TRUE(Ended(Train(OnRealRanksAfter(edit, {"--steps", "1", "--workers", "1"})), 0));
  const std::string config = Read("model/config.json");
  EXPECT_THAT(config, testing::HasSubstr(R"("n_head": 4)"));
  EXPECT_EQ(Read("model/tokenizer.json"), tokenizer);

  // A resumed job needs no folder, and the checkpoint has the files if state/ is lost.
  dir_.Write("copy/tokenizer.json", "{}");
  fs::remove_all(out_ / "state");
  const Flags more = {"--model", dir_ / "copy", "--steps", "2", "--workers", "1"};
  EXPECT_TRUE(Ended(Train(OnRealRanksAfter("rm -r copy", more)), 0,
                    {"tokenizer.json in", "keeps the files that it began with"}));
  EXPECT_EQ(Read("model/config.json"), config);
  EXPECT_EQ(Read("model/tokenizer.json"), tokenizer);
}

TEST_F(FixedModelTest, AnAdapterIsNeverMergedIntoAnotherBase) {
  ASSERT_TRUE(Ended(Lora(1, "bf16", "true"), 0));
  EXPECT_TRUE(Ended(Lora(2, "bf16", "mv gpt2 gpt2.old && mv retuned gpt2"), 2,
                    {"no longer has the weights"}));
  EXPECT_FALSE(fs::exists(out_ / "model"));
  EXPECT_TRUE(Ended(Lora(2, "bf16", "true"), 2, {"the model in", "has changed"}));
  EXPECT_TRUE(Ended(RunProcess({BuiltProgram("zerod"), "export", out_, "--out", dir_ / "exported"}),
                    2, {"the base model is no longer in"}));
}

TEST_F(FixedModelTest, AResumedAdapterNeedsItsBaseEvenIfTrainingHoldsThatExactly) {
  ASSERT_TRUE(Ended(Lora(1, "fp32", "true"), 0));
  EXPECT_TRUE(Ended(Lora(2, "fp32", "rm -r gpt2"), 2, {"no longer has the weights"}));
}

TEST_F(FixedModelTest, AResumeKeepsItsCommitWhenTheBranchMovesOn) {
  const fs::path repository = dir_ / "hub/models--org--tiny";
  const std::string first(40, 'a');
  const std::string second(40, 'b');
  ModelFixture::Gpt2().Write(repository / "snapshots" / first);
  Retuned().Write(repository / "snapshots" / second);
  const auto train = [&](Flags flags) {
    flags.insert(flags.end(), {"--model", "org/tiny"});
    return Train(flags, {{"HF_HUB_CACHE", dir_ / "hub"}, {"HF_HUB_OFFLINE", "1"}});
  };
  dir_.Write(repository / "refs/main", first);
  ASSERT_TRUE(Completed(train({"--steps", "2"}), 2));
  dir_.Write(repository / "refs/main", second);
  EXPECT_TRUE(Completed(train({"--steps", "3"}), 3, {"Resuming after step 2"}));
  EXPECT_TRUE(Ended(train({"--steps", "4", "--revision", second}), 2, {"another job", second}));
  EXPECT_TRUE(Ended(Train({"--revision", "v1"}), 2, {"--revision is for a model on the hub"}));
}

TEST_F(FixedModelTest, APartOfAnAdapterIsRefusedWithOrWithoutWeights) {
  dir_.Write("gpt2/adapter_config.json", "{}");
  for (int attempt = 0; attempt < 2; ++attempt) {
    for (const ProcessResult& run : std::vector<ProcessResult>{
             Train({}), RunProcess({BuiltProgram("zerod"), "plan", "--model", model_})}) {
      EXPECT_TRUE(Ended(run, 2, {"PEFT adapter", "no adapter_model.safetensors"}));
      EXPECT_FALSE(absl::StrContains(run.output(), "--from-scratch"));
    }
    fs::remove(model_ / "model.safetensors");
  }
}

}  // namespace
}  // namespace zerod
