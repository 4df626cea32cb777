// An `--out` that cannot do what a job needs, from the start or from some later moment.

#include <csignal>

#include "tests/client/train_fixture.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;

class LimitedOutTest : public TrainTest {
 protected:
  // See limited_fs.cc.
  static Environment Limited(Environment limits) {
    limits["LD_PRELOAD"] = BuiltProgram("liblimited_fs.so");
    return limits;
  }

  // Returns once the last save and the export have both failed.
  std::unique_ptr<Process> StartAndLoseRenames() const {
    auto train = std::make_unique<Process>(
        TrainCommandLine(out_, With(OnRealRanksAfter("touch bucket", {"--steps=2", "--stage=3"}))),
        Limited({{"NO_FOLDER_RENAMES", dir_ / "bucket"}}));
    WaitForText("logs/server.log", "the result could not be written");
    return train;
  }
};

TEST_F(LimitedOutTest, OneThatCannotRenameFoldersIsRefusedAtTheStart) {
  EXPECT_TRUE(Ended(Train({}, Limited({{"NO_FOLDER_RENAMES", dir_.Write("bucket", "")}})), 2,
                    {"--out", "rename folders"}));
  EXPECT_FALSE(fs::exists(dir_ / "runs"));
}

TEST_F(LimitedOutTest, OneThatIsTooSmallForTheResultIsRefusedAtTheStart) {
  ModelFixture huge = ModelFixture::Gpt2();
  huge.config["n_embd"] = "262144";
  huge.config["n_layer"] = "400";
  huge.files = 0;
  EXPECT_TRUE(Ended(
      Train({"--model", huge.Write(dir_ / "huge"), "--from-scratch", "--worker-memory", "1e8"}), 2,
      {"B free, but the result takes 1319.4TB"}));
  EXPECT_FALSE(fs::exists(dir_ / "runs"));
}

TEST_F(LimitedOutTest, ALineBreakInItsPathIsRefused) {
  EXPECT_TRUE(Ended(RunTrain(dir_ / "two\nlines", With({})), 2, {"two\\nlines", "line break"}));
}

TEST_F(LimitedOutTest, TheRanksKeepTheOnlyCopyUntilItCanBeWritten) {
  const std::unique_ptr<Process> train = StartAndLoseRenames();
  fs::remove(dir_ / "bucket");
  const TrainRun run = FinishTrain(*train, out_);
  ASSERT_TRUE(Completed(run, 2, {"only copy"}));
  EXPECT_EQ(run.summary->recoveries, 0);
  EXPECT_TRUE(IsFile(out_ / "model/model.safetensors"));
}

TEST_F(LimitedOutTest, ASignalEndsThatWait) {
  const std::unique_ptr<Process> train = StartAndLoseRenames();
  train->Signal(SIGTERM);
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 128 + SIGTERM, {"the job failed: the result"}));
}

TEST_F(LimitedOutTest, AnErrorAfterTheLastSaveHasFailedTrainsNothingAgain) {
  const TrainRun run = Train({"--steps", "3"}, {{"FAKE_EVENTS", "0:3:full,0:4:fail"}});
  EXPECT_TRUE(Ended(run, 1, {"rank 0 on worker-0 failed"}));
  EXPECT_FALSE(absl::StrContains(run.output(), "Rolling back"));
}

TEST_F(LimitedOutTest, ACancelLeavesNoUnfinishedSave) {
  const std::unique_ptr<Process> train = StartHeld();
  const fs::path shard =
      dir_.Write(out_ / "checkpoints/.step-2~saving-1/shard-00000.safetensors", "");
  WaitForText("state/coordinator.env", "ZEROD_TOKEN");
  EXPECT_TRUE(Ended(Steer({"cancel", "1"})->Wait(), 0));
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 1, {"cancelled"}));
  EXPECT_FALSE(fs::exists(shard.parent_path()));
}

TEST_F(LimitedOutTest, WithNoLocksItTrainsAndStillHasOneWriter) {
  const Environment no_locks = Limited({{"NO_LOCKS", "1"}});
  Environment held = no_locks;
  held.insert({{"FAKE_EVENTS", "0:3:hold"}, {"FAKE_RELEASE", dir_ / "release"}});
  Process first(TrainCommandLine(out_, With({"--steps", "5"})), held);
  first.WaitForLine("step 2/5");
  EXPECT_TRUE(Ended(Train({}, no_locks), 2, {"another `zerod train` is using it"}));
  first.SignalGroup(SIGKILL);
  FinishTrain(first, out_);

  const fs::path elsewhere = dir_.Write(out_ / "state/zerod.lock.claim-exclusive-0-1-0", "");
  EXPECT_TRUE(Ended(Train({}, no_locks), 2, {"another `zerod train` is using it"}));
  fs::last_write_time(elsewhere, fs::last_write_time(elsewhere) - std::chrono::minutes(1));
  EXPECT_TRUE(Completed(Train({"--steps", "5"}, no_locks), 5));
  for (const auto& entry : fs::directory_iterator(out_ / "state")) {
    EXPECT_FALSE(absl::StrContains(entry.path().native(), ".claim-")) << entry.path();
  }
}

}  // namespace
}  // namespace zerod
