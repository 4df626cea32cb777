#include "tests/client/train_fixture.h"
#include "worker/data/token_cache.h"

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

TEST_F(TrainTest, AWrongDataFlagIsNamedAndLeavesNothing) {
  const std::pair<Flags, std::string> cases[] = {
      {{"--eval-data", dir_ / "*.csv"}, "--eval-data: no file matches"},
      {{"--eval-data", dir_.Write("bad.jsonl", "\n{}")}, "bad.jsonl:2"},
      {{"--eval-every", "2"}, "--eval-data"},
      {{"--data-format", "xml"}, "'xml' is not text"},
      {{"--chat-template", dir_ / "absent.jinja"}, "absent.jinja"},
      {{"--text-column", "a", "--prompt-column", "b"}, "different kinds of row"}};
  for (const auto& [flags, problem] : cases) {
    EXPECT_TRUE(Ended(Train(flags), 2, {problem}));
    EXPECT_FALSE(std::filesystem::exists(out_));
  }
}

}  // namespace
}  // namespace zerod
