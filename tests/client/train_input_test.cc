// Wrong input, and what `train` does with a folder that is already there.

#include "tests/client/train_fixture.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

using InputTest = TrainTest;
using OutFolderTest = TrainTest;

TEST_F(InputTest, WrongInputExitsWithTwoNamesItselfAndLeavesNothing) {
  ModelFixture no_weights = ModelFixture::Gpt2();
  no_weights.files = 0;
  const std::vector<std::pair<Flags, std::string>> cases = {
      {{"--checkpoint-every", "0"}, "--checkpoint-every"},
      {{"--checkpoint-seconds", "-1"}, "--checkpoint-seconds"},
      {{"--keep-checkpoints", "0"}, "--keep-checkpoints"},
      {{"--steps", "0"}, "--steps"},
      {{"--steps", "2", "--epochs", "2"}, "--epochs"},
      {{"--seed", "-1"}, "--seed"},
      {{"--workers", "two"}, "--workers"},
      {{"--stage", "4"}, "--stage"},
      {{"--lr", "nan"}, "--lr"},
      {{"--lease", "0"}, "--lease"},
      {{"--export-dtype", "int8"}, "fp32, bf16 or fp16"},
      {{"--device", "tpu"}, "--device"},
      {{"--device", "cuda"}, "0 GPUs"},
      {{"--seq-len", "65"}, "64 positions"},
      {{"--rank-program", dir_ / "absent"}, "--rank-program"},
      {{"--config", dir_ / "absent.json"}, "absent.json"},
      {{"--config", dir_.path()}, "Is a directory"},
      {{"--config", dir_.Write("broken.json", "{")}, "JSON"},
      {{"--set", "zero_optimization.stag=1"}, "zero_optimization.stag"},
      {{"--data", dir_ / "absent.txt"}, "absent.txt"},
      {{"--data", dir_.Write("bad.jsonl", "{\"input_ids\": [1, 9999]}\n")}, "bad.jsonl"},
      {{"--model", dir_ / "absent/model"}, "absent/model"},
      {{"--model", no_weights.Write(dir_ / "bare")}, "--from-scratch"},
  };
  for (const auto& [flags, named] : cases) {
    const TrainRun run = Train(flags, {{"HF_HUB_OFFLINE", "1"}});
    EXPECT_TRUE(Ended(run, 2, {named})) << flags[0];
    EXPECT_EQ(run.out, "") << flags[0];
    EXPECT_FALSE(fs::exists(dir_ / "runs")) << flags[0];
  }
  EXPECT_TRUE(Ended(Train({"--model", dir_ / "bare", "--from-scratch"}), 0, {"from scratch"}));
}

TEST_F(InputTest, AWrongKeyIsFoundBeforeTheDataIsRead) {
  EXPECT_TRUE(Ended(Train({"--data", dir_.Write("bad.jsonl", "{\n"), "--set", "fp16.enable=true"}),
                    2, {"fp16.enable"}));
}

TEST(CommandTest, VersionHelpAndMistakes) {
  const std::string zerod = BuiltProgram("zerod");
  EXPECT_TRUE(Ended(RunProcess({zerod, "--version"}), 0, {"zerod 0."}));
  EXPECT_TRUE(Ended(RunProcess({zerod, "train", "--help"}), 0, {"--reproducible"}));
  EXPECT_TRUE(Ended(RunProcess({zerod}), 2, {"train"}));
  EXPECT_TRUE(Ended(RunProcess({zerod, "trian"}), 2, {"'trian'"}));
  EXPECT_TRUE(Ended(RunProcess({zerod, "train", "--modle", "m"}), 2, {"'--modle'"}));
  EXPECT_TRUE(Ended(RunProcess({zerod, "train"}), 2, {"--model is required"}));
}

TEST_F(OutFolderTest, AFinishedJobSaysSoAndChangesNothing) {
  ASSERT_TRUE(Ended(Train({}), 0));
  const auto before = Snapshot();
  EXPECT_TRUE(Ended(Train({}), 0, {"already finished"}));
  fs::copy(dir_ / "gpt2", dir_ / "moved");
  EXPECT_TRUE(Ended(Train({"--workers", "3", "--model", dir_ / "moved"}), 0, {"already finished"}));
  EXPECT_EQ(Snapshot(), before);
}

TEST_F(OutFolderTest, AnotherJobIsRefusedWithTheDifferenceNamed) {
  ASSERT_TRUE(Ended(Train({}), 0));
  const auto before = Snapshot();
  EXPECT_TRUE(Ended(Train({"--lr", "0.5"}), 2, {"optimizer.params.lr was"}));
  EXPECT_TRUE(Ended(Train({"--steps", "3"}), 2, {"the last step has other rows"}));
  EXPECT_EQ(Snapshot(), before);
}

TEST_F(OutFolderTest, ALostSummaryIsWrittenAgainFromTheStore) {
  ASSERT_TRUE(Ended(Train({}), 0));
  const auto before = Snapshot();
  fs::remove(out_ / "summary.json");
  fs::resize_file(out_ / "metrics.jsonl", 10);
  EXPECT_TRUE(Ended(Train({}), 0, {"already finished"}));
  EXPECT_EQ(Snapshot(), before);
}

TEST_F(OutFolderTest, AFailedJobWithNoCheckpointStartsAgainFromStepOne) {
  ASSERT_TRUE(Ended(Train({"--steps", "4"}, {{"FAKE_EVENTS", "0:3:kill"}}), 1));
  const auto before = Snapshot();
  EXPECT_TRUE(Ended(Train({"--seq-len", "999"}), 2));
  EXPECT_EQ(Snapshot(), before);
  const TrainRun run = Train({"--steps", "3"});
  EXPECT_TRUE(Ended(run, 0, {"after 2 of 4 steps", "starts from step 1"}));
  EXPECT_EQ(run.Column(&StepMetrics::step), (std::vector<int64_t>{1, 2, 3}));
}

TEST_F(OutFolderTest, WhatZerodDidNotWriteIsNeverReplaced) {
  for (const char* name : {"model/mine", "metrics.jsonl", "summary.json", "state/mine"}) {
    dir_.Write(out_ / name, "mine");
    const auto before = Snapshot();
    EXPECT_TRUE(Ended(RunProcess(TrainCommandLine(out_, With({}))), 2, {"zerod did not write"}));
    EXPECT_EQ(Snapshot(), before);
    fs::remove_all(out_);
  }
  ASSERT_TRUE(Ended(Train({}, {{"FAKE_EVENTS", "0:2:kill"}}), 1));
  dir_.Write(out_ / "model/mine", "mine");
  EXPECT_TRUE(Ended(Train({}), 2, {"'model', which zerod did not write"}));
  EXPECT_EQ(Read("model/mine"), "mine");
}

TEST_F(OutFolderTest, TheModelOfAJobThatDiedAtItsEndIsKept) {
  ASSERT_TRUE(Ended(Train({"--steps", "2"}, {{"FAKE_EVENTS", "0:3:kill"}}), 1));
  const std::string weights = Read("model/weights");
  EXPECT_TRUE(Ended(Train({"--steps", "2"}), 0, {"model.old"}));
  EXPECT_EQ(Read("model.old/weights"), weights);
}

TEST_F(OutFolderTest, AFileCannotBeTheFolder) {
  dir_.Write(out_, "mine");
  EXPECT_TRUE(Ended(Train({}), 2, {"not a folder"}));
  EXPECT_TRUE(Ended(RunTrain(out_ / "below", With({})), 2, {"--out"}));
}

TEST_F(OutFolderTest, ASecondTrainIsRefusedAndHarmsNothing) {
  const std::unique_ptr<Process> first = StartHeld();
  EXPECT_TRUE(Ended(Train({}), 2, {"another `zerod train` is using it"}));
  Release();
  const TrainRun run = FinishTrain(*first, out_);
  EXPECT_TRUE(Ended(run, 0));
  EXPECT_EQ(run.metrics.size(), 5);
}

TEST_F(OutFolderTest, ANewerStoreIsRefusedAndLeftAlone) {
  ASSERT_TRUE(Ended(Train({}, {{"FAKE_EVENTS", "0:2:kill"}}), 1));
  dir_.Write(out_ / "state/db/FORMAT", "zerod job store 999\n");
  const auto before = Snapshot();
  EXPECT_TRUE(Ended(Train({}), 2, {"format 999"}));
  EXPECT_EQ(Snapshot(), before);
}

}  // namespace
}  // namespace zerod
