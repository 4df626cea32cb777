// Help, mistyped words, job files, and flags that contradict each other.

#include "tests/client/train_fixture.h"

namespace zerod {
namespace {

class CommandLineTest : public TrainTest {
 protected:
  static ProcessResult Zerod(Flags words) {
    words.insert(words.begin(), BuiltProgram("zerod"));
    return RunProcess(words);
  }
};

TEST_F(CommandLineTest, HelpIsGroupedAndFitsEightyColumns) {
  EXPECT_TRUE(
      Ended(Zerod({"train", "--help"}), 0, {"\nLoRA:", "\nEvaluation:", "(default:", "Example:"}));
  for (const Flags& words : {Flags{"--help"}, Flags{"train", "--help"}, Flags{"eval", "--help"},
                             Flags{"plan", "--help"}, Flags{"submit", "--help"},
                             Flags{"plan", "--model", defaults_.at("--model"), "--gpu", "h100"}}) {
    const ProcessResult run = Zerod(words);
    EXPECT_TRUE(Ended(run, 0));
    for (const std::string_view line : absl::StrSplit(run.out, '\n')) {
      if (!line.starts_with("Model: /")) EXPECT_LE(line.size(), 80) << line;
    }
  }
}

TEST_F(CommandLineTest, AMistypedWordGetsTheNearestRightOne) {
  const std::pair<Flags, std::string> cases[] = {
      {{"trian"}, "did you mean train?"},
      {{"evaluate"}, "did you mean eval?"},
      {{"train", "--epoch", "2"}, "did you mean --epochs?"},
      {{"train", "--lora_alpha=2"}, "did you mean --lora-alpha?"},
      {{"train", "--learning_rate", "1"}, "here that is --lr"},
      {{"submit", "--per_device_train_batch_size=1"}, "here that is --micro-batch-size"},
      {{"jobs", "--learning_rate"}, "'--learning_rate'. See `zerod jobs --help`"}};
  for (const auto& [words, advice] : cases) EXPECT_TRUE(Ended(Zerod(words), 2, {advice}));
}

TEST_F(CommandLineTest, ABadJobFileIsRefusedByItsCause) {
  std::string laughs = "config:\n  a0: &a0 [1, 1]\n";
  for (int i = 1; i < 30; ++i) {
    absl::StrAppend(&laughs, "  a", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, "]\n");
  }
  const std::pair<std::string, std::string> cases[] = {
      {"stepz: 3", "unknown key 'stepz': did you mean steps?"},
      {R"({"learning_rate": 1})", "unknown key 'learning_rate': here that is lr"},
      {"job: other.yaml", "unknown key 'job'"},
      {"lora_rank: 1\nlora-rank: 2", "'lora-rank' twice"},
      {"steps: many", "'many' is not a whole number"},
      {"keep_best: 3", "must be true or false"},
      {"split: ''", "'split' is empty"},
      {"steps: [1", "line 1"},
      {"- steps", "one mapping"},
      {"", "one mapping"},
      {"config: &a {b: *a}", "nested too deeply"},
      {"config: " + std::string(100000, '['), "job.yaml"},
      {laughs, "too large"}};
  for (const auto& [text, cause] : cases) {
    EXPECT_TRUE(Ended(Train({"--job", dir_.Write("job.yaml", text)}), 2, {cause}));
  }
  EXPECT_TRUE(Ended(Train({"--job", dir_ / "absent"}), 2, {"absent: No such file"}));
  EXPECT_FALSE(std::filesystem::exists(out_));
}

TEST_F(CommandLineTest, FlagsThatCannotHoldAreRefusedByName) {
  const std::string data = defaults_.at("--data");
  const std::pair<Flags, std::string> cases[] = {
      {{"--data-weights", "3,1"}, "--data-weights has 2 weights for 1 --data"},
      {{"--data", data, "--data", data, "--data-weights", "1"}, "has 1 weight for 2 --data"},
      {{"--data", data, "--data", data, "--data-weights", "1,0"}, "--data-weights must be"},
      {{"--data", data, "--data", dir_ / "absent"}, "absent"},
      {{"--eval-fraction", "1"}, "--eval-fraction must be"},
      {{"--eval-fraction", "0.0001"}, "holds out nothing"},
      {{"--keep-best"}, "--keep-best needs --eval-data or --eval-fraction"},
      {{"--patience", "2"}, "--patience needs"},
      {{"--no-merge"}, "--no-merge needs --lora-rank"},
      {{"--epochs", "0"}, "--epochs must be above 0"},
      {{"--warmup-ratio", "2"}, "--warmup-ratio must be"},
      {{"--schedule", "poly"}, "--schedule"},
      {{"--adapter", dir_ / "absent"}, "--adapter: there is no folder"},
      {{"--adapter", dir_.path()}, "has no adapter_config.json"},
      {{"--add-tokens", "a,,b"}, "empty item"},
      {{"--lora-modules-to-save", "wte"}, "rank"},
      {{"--lora-rank", "2", "--lora-modules-to-save", "score"}, "'score' is not in the model"}};
  for (const auto& [flags, cause] : cases) {
    EXPECT_TRUE(Ended(Train(flags), 2, {cause}));
    EXPECT_FALSE(std::filesystem::exists(out_));
  }
}

}  // namespace
}  // namespace zerod
