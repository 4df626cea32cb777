// `zerod plan`, and the refusal of a job that does not fit.

#include "core/config/flat_json.h"
#include "tests/client/train_fixture.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

class PlanTest : public TrainTest {
 protected:
  static ProcessResult Plan(Flags flags) {
    flags.insert(flags.begin(), {BuiltProgram("zerod"), "plan"});
    return RunProcess(flags);
  }

  static FlatJson PlanJson(Flags flags) {
    flags.emplace_back("--json");
    const ProcessResult run = Plan(flags);
    EXPECT_TRUE(Ended(run, 0));
    return FlattenJson(run.out).value();
  }

  const std::string model_ = defaults_.at("--model");
  const std::string data_ = defaults_.at("--data");
  // Nothing but a config.json.
  const std::string large_ = dir_.Write("70b/config.json", R"({"model_type": "llama",
      "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
      "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 32000})")
                                 .parent_path();
};

TEST_F(PlanTest, ShowsTheConfigThatTrainUsesAndWritesNothing) {
  const std::string config = dir_.Write("config.json", R"({"train_micro_batch_size_per_gpu": "auto",
      "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}, "gradient_cliping": 2,})");
  const FlatJson plan = PlanJson({"--model", model_, "--data", data_, "--config", config, "--out",
                                  out_, "--workers", "2", "--lr", "0.5"});
  EXPECT_FALSE(std::filesystem::exists(out_.parent_path()));
  EXPECT_EQ(plan.at("config.zero_optimization.reduce_bucket_size").whole(), 32 * 32);
  EXPECT_EQ(plan.at("config.optimizer.params.lr").number, 0.5);
  EXPECT_TRUE(plan.at("fits").is_true());
  EXPECT_TRUE(absl::StrContains(plan.at("row").string, "aaa⟧"));
  const std::string warning = "did you mean gradient_clipping?";
  EXPECT_TRUE(absl::StrContains(plan.at("warnings").text, warning));
  EXPECT_TRUE(
      Completed(Train({"--config", config, "--lr", "0.5"}), plan.at("steps").whole(), {warning}));
}

TEST_F(PlanTest, NeedsNeitherWeightsNorTokenizerNorData) {
  for (Flags flags : {Flags{}, Flags{"--data", data_}}) {
    flags.insert(flags.end(), {"--model", large_, "--seq-len", "2048", "--workers", "64",
                               "--worker-memory", "80", "--precision", "bf16", "--recompute"});
    const FlatJson plan = PlanJson(flags);
    EXPECT_EQ(plan.at("parameters").whole(), 68'976'648'192);
    EXPECT_EQ(plan.at("config.zero_optimization.stage").whole(), 3);
    EXPECT_TRUE(plan.at("fits").is_true());
  }
  EXPECT_TRUE(Ended(Plan({"--model", large_, "--worker-memory", "80"}), 0,
                    {"stage  offload", "It does not fit", "would fit with"}));
}

TEST_F(PlanTest, WrongInputIsNamedAsByTrain) {
  EXPECT_TRUE(Ended(Plan({"--model", dir_ / "absent"}), 2, {"absent"}));
  EXPECT_TRUE(Ended(Plan({"--model", model_, "--seq-len", "65"}), 2, {"--seq-len"}));
  EXPECT_TRUE(
      Ended(Plan({"--model", model_, "--data", dir_.Write("bad.jsonl", "{\n")}), 2, {"bad.jsonl"}));
  EXPECT_TRUE(Ended(Plan({"--model", model_, "--lora-rank", "2", "--lora-targets", "q_proj"}), 2,
                    {"q_proj"}));
}

TEST_F(PlanTest, TrainRefusesWhatDoesNotFitBeforeItLooksForTheWeights) {
  EXPECT_TRUE(Ended(Train({"--model", large_, "--worker-memory", "80"}), 2,
                    {"does not fit", "has 80.00 GiB", "would fit with"}));
  EXPECT_TRUE(Ended(Train({"--worker-memory", "0.01"}), 2, {"add --worker-memory 1"}));
  EXPECT_FALSE(std::filesystem::exists(out_));
  EXPECT_TRUE(Completed(Train({"--worker-memory", "1", "--steps", "2"}), 2));
}

TEST_F(PlanTest, AnswersForACardThatIsNotThere) {
  Flags flags = {"--model", large_, "--lora-rank", "8", "--recompute", "--gpu", "RTX 4090"};
  EXPECT_TRUE(Plan(flags).out.starts_with("It does not fit."));
  flags.insert(flags.end(), {"--workers", "16", "--batch-size", "16"});
  const FlatJson plan = PlanJson(flags);
  EXPECT_TRUE(plan.at("fits").is_true() && plan.at("config.bf16.enabled").is_true());
  EXPECT_EQ(plan.at("available_bytes").whole(), int64_t{24564} << 20);
  EXPECT_EQ(plan.at("memory.program").whole(), int64_t{2048 + 7 * 384} << 20);
  EXPECT_FALSE(absl::StrContains(Plan(flags).out, "zero_optimization"));
  flags.insert(flags.end(), {"--show-config", "--offload", "--stage", "3", "--host-memory", "32"});
  EXPECT_TRUE(Ended(Plan(flags), 0, {"zero_optimization", "It does not fit", "has 4.00 GiB"}));

  EXPECT_TRUE(Ended(Plan({"--model", large_, "--gpu", "h900"}), 2, {"'h900'", "a100-40"}));
  EXPECT_TRUE(Ended(Plan({"--model", large_, "--gpu", "v100"}), 2, {"too old"}));
}

}  // namespace
}  // namespace zerod
