#include "data/token_cache.h"
#include "storage/checkpoint/checkpoint_root.h"
#include "tests/client/train_fixture.h"

namespace zerod {
namespace {

// 16 examples of 4 tokens.
std::string Table() {
  std::string table = "q,a\n";
  for (char c = 'a'; c < 'q'; ++c) table.append({c, '=', ',', c, '\n'});
  return table;
}

TEST_F(TrainTest, TheDataFlagsShapeTheRowsAndASecondRunReusesThem) {
  dir_.Write("set/a.dat", Table());
  Flags flags = {"--data",
                 dir_ / "set/*.dat",
                 "--eval-data",
                 dir_.Write("held-out", "q,a\nx,y\n"),
                 "--data-format",
                 "csv",
                 "--prompt-column",
                 "q",
                 "--completion-column",
                 "a",
                 "--seq-len",
                 "16",
                 "--checkpoint-every",
                 "1",
                 "--steps",
                 "2"};
  const std::string summary =
      "Data: 16 examples packed into 4 rows of up to 16 tokens: 64 tokens, 50% of them targets";
  EXPECT_TRUE(Completed(Train(flags), 2, {summary + "\n", "Evaluation data: 1 example in 1 row"}));
  flags.back() = "3";
  EXPECT_TRUE(Completed(Train(flags), 3, {summary + " (from the cache)", "Resuming after step 2"}));
  EXPECT_EQ(TokenCache::Open(out_ / "state/tokens-eval").value().tokens(), 3);

  flags.emplace_back("--no-packing");
  EXPECT_TRUE(Ended(Train(flags), 2, {"data"}));
  EXPECT_EQ(TokenCache::Open(out_ / "state/tokens").value().rows(), 4);
}

TEST_F(TrainTest, AChatTemplateTravelsWithTheJob) {
  const std::string text = "{{ messages }}\n";
  ASSERT_TRUE(
      Completed(Train({"--steps", "1", "--chat-template", dir_.Write("t.jinja", text)}), 1));
  const Checkpoint saved = CheckpointRoot(out_ / "checkpoints").Open("step-1").value();
  EXPECT_EQ(saved.header().job.at("chat_template"), text);
}

TEST_F(TrainTest, TheSplitsTheKwargsAndTheEndTokenReachTheJob) {
  dir_.Write("set/train_a.jsonl", "no rows");
  dir_.Write("set/train_b.jsonl", R"({"instruction": "a", "output": "b"})");
  dir_.Write("set/train_c.jsonl", R"({"instruction": "a", "output": "bc"})");
  const std::string source = "{% for m in messages %}{{ m.content }}{{ ending }}{% endfor %}";
  ASSERT_TRUE(Completed(Train({"--steps", "1", "--data", dir_ / "set", "--split", "train_b",
                               "--eval-data", dir_ / "set", "--eval-split", "train_c",
                               "--chat-template", dir_.Write("t.jinja", source),
                               "--chat-template-kwargs", R"({"ending": "<|endoftext|>"})"}),
                        1,
                        {"Data: 1 example in 1 row of up to 4 tokens",
                         "data: 1 example in 1 row of up to 5 tokens"}));
  const Checkpoint saved = CheckpointRoot(out_ / "checkpoints").Open("step-1").value();
  EXPECT_EQ(saved.header().job.at("end_tokens"), "256");
}

TEST_F(TrainTest, AFinishedJobSaysThatItDoesNotEvaluateOtherData) {
  const auto train = [this](const std::string& held_out) {
    return Train({"--steps", "1", "--eval-data", dir_.Write("held-out.txt", held_out)});
  };
  ASSERT_TRUE(Completed(train("some words"), 1));
  const TrainRun same = train("some words");
  EXPECT_TRUE(Ended(same, 0, {"already finished"}));
  EXPECT_FALSE(absl::StrContains(same.output(), "no effect")) << same.output();
  EXPECT_TRUE(Ended(train("other words"), 0, {"already finished", "--eval-data has no effect"}));
}

TEST_F(TrainTest, ASmallFileMayBeReadForVeryManyEpochs) {
  EXPECT_TRUE(
      Ended(Train({"--epochs", "2000000"}, {{"FAKE_EVENTS", "0:2:invalid"}}), 2, {"step 1/"}));
}

TEST_F(TrainTest, AWrongDataFlagIsNamedAndLeavesNothing) {
  const std::pair<Flags, std::string> cases[] = {
      {{"--eval-data", dir_ / "*.csv"}, "--eval-data: no file matches"},
      {{"--eval-data", dir_.Write("bad.jsonl", "\n{}")}, "bad.jsonl:2"},
      {{"--eval-every", "2"}, "--eval-data"},
      {{"--data-format", "xml"}, "'xml' is not text"},
      {{"--chat-template", dir_ / "absent.jinja"}, "absent.jinja"},
      {{"--chat-template", dir_.Write("latin.jinja", "\xff")}, "is not UTF-8"},
      {{"--text-column", "a", "--prompt-column", "b"}, "different kinds of row"}};
  for (const auto& [flags, problem] : cases) {
    EXPECT_TRUE(Ended(Train(flags), 2, {problem}));
    EXPECT_FALSE(std::filesystem::exists(out_));
  }
}

}  // namespace
}  // namespace zerod
