#include "tests/data/data_fixture.h"

namespace zerod {
namespace {

class SplitsTest : public DataTest {
 protected:
  // Each file has one row, whose text is its place in `files`.
  void WriteSet(const Lines& files) {
    std::filesystem::remove_all(dir_ / "set");
    for (size_t i = 0; i < files.size(); ++i) {
      dir_.Write("set/" + files[i] + ".jsonl", absl::StrCat(R"({"text": ")", i, "\"}"));
    }
  }

  // Or the error's message.
  std::string Read(const std::string& split = "", const std::string& data = "set") {
    request_.split = split;
    const absl::Status status = Prepare(dir_ / data);
    return status.ok() ? absl::StrJoin(TextRows(dir_ / data), "") : std::string(status.message());
  }

  testing::AssertionResult Refuses(const std::string& split, std::string_view why) {
    request_.split = split;
    return FailsWith(Prepare(dir_ / "set"), why);
  }
};

TEST_F(SplitsTest, TheFilesOfOneSplitAreJoined) {
  for (const Lines& files : {Lines{"train-00000-of-00002-ab", "train-00001-of-00002-cd", "test"},
                             Lines{"c4-train.0000-of-0002", "c4-train.0001-of-0002", "c4-dev"},
                             Lines{"train_part1", "train_part2", "val_part1"},
                             Lines{"01_train", "02_train", "loose", "03_test"},
                             Lines{"train/a/cats_train", "train/b/dogs", "test/a/cats"},
                             Lines{"a", "b", "test"}, Lines{"more", "train"}}) {
    WriteSet(files);
    EXPECT_EQ(Read(), "0$1$") << files[0];
  }
}

TEST_F(SplitsTest, SeveralAreJoinedOnlyByName) {
  WriteSet({"data/train_a-00000-of-00001", "data/train_b-00000-of-00001",
            "data/test_a-00000-of-00001", "data/test_b-00000-of-00001"});
  EXPECT_TRUE(Refuses("", "the splits test_a, test_b, train_a, train_b. Name one with --split"));
  EXPECT_TRUE(Refuses("train", "--split train: "));
  EXPECT_EQ(Read("train_b"), "1$");
  EXPECT_TRUE(Warned("and 2 more: skipped: not of the split train_b"));
  EXPECT_EQ(Read("train_a,Train_b"), "0$1$");
  EXPECT_EQ(Read("", "set/data/train*"), "0$1$");
  EXPECT_EQ(Read("test_a", "set/*/*_a*"), "2$");
  request_.held_out = true;
  EXPECT_TRUE(Refuses("", "Name one with --eval-split"));
  request_.held_out = false;

  WriteSet({"code-00000-of-00001", "math-00000-of-00001"});
  EXPECT_TRUE(Refuses("", "the splits code, math."));
  WriteSet({"validation", "test"});
  EXPECT_TRUE(Refuses("", "the splits test, validation."));
  WriteSet({"a", "b"});
  EXPECT_TRUE(Refuses("a", "has no splits"));
}

TEST_F(SplitsTest, SoAreSubsets) {
  WriteSet({"de/train", "en/train"});
  EXPECT_TRUE(Refuses("", "the splits de/train, en/train."));
  EXPECT_TRUE(Refuses("train", "the splits de/train, en/train."));
  EXPECT_EQ(Read("en/train"), "1$");
  EXPECT_EQ(Read("", "set/de"), "0$");
}

TEST_F(SplitsTest, ACardNamesThem) {
  WriteSet({"a", "b", "c"});
  dir_.Write("set/README.md", R"(---
configs:
- config_name: small
  data_files: "a.jsonl"
- config_name: large
  data_files:
  - split: first
    path: b.*
  - split: second
    path:
    - c.jsonl
license: mit
---
)");
  EXPECT_TRUE(Refuses("", "the splits large/first, large/second, small/train."));
  EXPECT_EQ(Read("small/train"), "0$");
  EXPECT_EQ(Read("second"), "2$");
}

}  // namespace
}  // namespace zerod
