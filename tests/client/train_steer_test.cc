// Steering a running `train`, and workers that join and leave it.

#include <csignal>

#include "tests/client/train_fixture.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using SteerTest = TrainTest;
using ShortLeaseSteerTest = TrainTest;
using Sizes = std::vector<int>;

TEST_F(SteerTest, SaveWaitsForTheCheckpointOfTheNextStep) {
  const std::unique_ptr<Process> train = StartHeld({}, "0:4:hold,0:4:full,0:5:hold");
  const std::unique_ptr<Process> first = Steer({"save", "1"});
  first->WaitForLine("will save");
  Release(3);
  EXPECT_TRUE(
      Ended(first->Wait(), 0, {"Saved step 3 in " + (out_ / "checkpoints/step-3").native()}));
  const std::unique_ptr<Process> second = Steer({"save", "1"});
  second->WaitForLine("will save");
  Release(4);
  EXPECT_TRUE(Ended(second->Wait(), 1, {"step 4 was not saved: the disk is full"}));
  Release();
  EXPECT_TRUE(Completed(FinishTrain(*train, out_), 5));
}

TEST_F(SteerTest, TrainWaitsOutAPauseAndTakesANewLearningRate) {
  const std::unique_ptr<Process> train = StartHeld();
  const std::unique_ptr<Process> pause = Steer({"pause", "1"});
  pause->WaitForLine("will pause");
  Release();
  EXPECT_TRUE(Ended(pause->Wait(), 0, {"paused after step 3"}));
  train->WaitForLine("`zerod resume 1` goes on");
  EXPECT_TRUE(Ended(Steer({"status", "1"})->Wait(), 0, {"paused", "step 3 of 5", "0.1111"}));
  EXPECT_TRUE(Ended(Steer({"fetch", "1", "--out", dir_ / "copy"})->Wait(), 0, {"metrics.jsonl"}));
  EXPECT_TRUE(Ended(Steer({"logs", "1", "--rank", "1"})->Wait(), 0, {"it has met its peer"}));
  EXPECT_TRUE(Ended(Steer({"set", "1", "lr=0.25"})->Wait(), 0, {"0.25 from step 4"}));
  EXPECT_TRUE(Ended(Steer({"resume", "1"})->Wait(), 0));
  const TrainRun run = FinishTrain(*train, out_);
  ASSERT_TRUE(Completed(run, 5, {"From step 4 the learning rate is 0.25"}));
  EXPECT_NE(run.metrics[2].lr, 0.25);
  EXPECT_EQ(run.metrics[4].lr, 0.25);
}

TEST_F(ShortLeaseSteerTest, WatchNamesTheWorkerThatHoldsUpAStep) {
  const std::unique_ptr<Process> train = StartHeld({"--lease", "2"});
  const std::unique_ptr<Process> watch = Steer({"watch", "1", "--history"});
  EXPECT_TRUE(absl::StrContains(watch->WaitForLine("<- straggler"), "0  worker-0"));
  EXPECT_TRUE(Ended(Steer({"status", "1", "--json"})->Wait(), 0, {R"("straggler":"worker-0")"}));
  Release();
  EXPECT_TRUE(Completed(FinishTrain(*train, out_), 5, {"step 3 has stalled"}));
  EXPECT_TRUE(Ended(watch->Wait(), 0, {"Succeeded"}));
}

TEST_F(SteerTest, ASignalEndsAPausedTrain) {
  const std::unique_ptr<Process> train = StartHeld();
  ASSERT_TRUE(Ended(Steer({"pause", "1", "--no-wait"})->Wait(), 0));
  Release();
  train->WaitForLine("Paused after step 3");
  train->Signal(SIGINT);
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 128 + SIGINT, {"resumes after step 3"}));
}

TEST_F(SteerTest, ACancelledTrainEndsAndCanBeRunAgain) {
  const std::unique_ptr<Process> train = StartHeld({"--checkpoint-every", "2"});
  train->WaitForLine("Saved step 2");
  EXPECT_TRUE(Ended(Steer({"cancel", "1"})->Wait(), 0, {"step 2 stays"}));
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 1, {"cancelled after 2 steps"}));
  EXPECT_TRUE(Completed(Train({"--steps", "5"}), 5, {"Resuming after step 2"}));
}

TEST_F(SteerTest, WrongCommandsAreNamedAndHarmNothing) {
  const std::unique_ptr<Process> train = StartHeld();
  EXPECT_TRUE(Ended(Steer({"save", "7"})->Wait(), 2, {"no job '7'"}));
  EXPECT_TRUE(Ended(Steer({"resize", "1", "0"})->Wait(), 2, {"'0'"}));
  EXPECT_TRUE(Ended(Steer({"worker"})->Wait(), 2, {"--root"}));
  Environment access = Access();
  access["ZEROD_TOKEN"] = "wrong";
  EXPECT_TRUE(Ended(RunProcess({BuiltProgram("zerod"), "resize", "1", "1"}, access), 2, {"token"}));
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  EXPECT_TRUE(Completed(run, 5));
  EXPECT_EQ(run.Column(&StepMetrics::workers), Sizes(5, 2));
}

TEST_F(SteerTest, TrainStartsAndRetiresWorkersToMeetAResize) {
  const std::unique_ptr<Process> train = StartHeld({}, "0:4:hold,0:5:hold");
  ASSERT_TRUE(Ended(Steer({"resize", "1", "4"})->Wait(), 0));
  WaitForText("logs/server.log", "worker-2 joined");
  WaitForText("logs/server.log", "worker-3 joined");
  Release(3);
  WaitForText("logs/rank-0.log", "holding before step 4");
  ASSERT_TRUE(Ended(Steer({"resize", "1", "1"})->Wait(), 0));
  Release(4);
  for (const char* number : {"1", "2", "3"}) {
    WaitForText("logs/server.log", absl::StrCat("worker-", number, " retired"));
  }
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  ASSERT_TRUE(Completed(run, 5));
  EXPECT_EQ(run.Column(&StepMetrics::workers), (Sizes{2, 2, 2, 4, 1}));
  EXPECT_EQ(run.summary->recoveries, 0);
  EXPECT_EQ(run.err, "");
}

TEST_F(SteerTest, AResizeWhoseSaveFailsLosesNoStep) {
  const std::unique_ptr<Process> train = StartHeld({}, "0:3:full");
  ASSERT_TRUE(Ended(Steer({"resize", "1", "1"})->Wait(), 0));
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  EXPECT_TRUE(Completed(run, 5, {"step 3 was not saved"}));
  EXPECT_EQ(run.Column(&StepMetrics::workers), Sizes(5, 2));
  EXPECT_FALSE(absl::StrContains(run.out, "Going on"));
}

TEST_F(SteerTest, AWorkerLeavesWhenDrainedOrOnSigtermAndTheLastOneStopsTheJob) {
  const std::unique_ptr<Process> train = StartHeld({}, "0:4:hold");
  ASSERT_TRUE(Ended(Steer({"drain", "worker-0", "--no-wait"})->Wait(), 0));
  WaitForText("logs/server.log", "worker-0 wants to retire");
  Release(3);
  train->WaitForLine("Going on after step 3 with 1 worker");
  kill(Find(*train, "--name worker-1"), SIGTERM);
  WaitForText("logs/server.log", "worker-1 wants to retire");
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  EXPECT_TRUE(Ended(run, 128 + SIGTERM, {"workers have left", "resumes after step 4"}));
  EXPECT_EQ(run.Column(&StepMetrics::workers), (Sizes{2, 2, 2, 1}));
}

TEST_F(ShortLeaseSteerTest, AGuestWorkerIsTakenOnAndItsDeathLeavesTheJobShortHanded) {
  const std::unique_ptr<Process> train = StartHeld({"--lease", "6"}, "0:5:hold");
  const std::unique_ptr<Process> guest =
      Steer({"worker", "--root", dir_.path(), "--name", "the-guest-worker", "--rank-program",
             BuiltProgram("fake_rank")});
  guest->WaitForLine("joined");
  ASSERT_TRUE(Ended(Steer({"resize", "1", "3"})->Wait(), 0));
  Release(3);
  train->WaitForLine("step 4/5");
  guest->Signal(SIGKILL);
  train->WaitForLine("Going on after step 3 with 2 workers");
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  EXPECT_TRUE(Completed(run, 5, {"after step 3 with 3 workers", "the-guest-worker is gone"}));
  EXPECT_FALSE(fs::exists(out_ / "logs/worker-2.log"));
}

TEST_F(SteerTest, AWorkerRunsNoJobOutsideItsRoots) {
  const std::unique_ptr<Process> train = StartHeld();
  const std::unique_ptr<Process> guest =
      Steer({"worker", "--root", out_, "--rank-program", BuiltProgram("fake_rank")});
  guest->WaitForLine("joined");
  ASSERT_TRUE(Ended(Steer({"resize", "1", "3"})->Wait(), 0));
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  EXPECT_TRUE(Completed(run, 5));
  EXPECT_EQ(run.Column(&StepMetrics::workers), Sizes(5, 2));
  guest->Signal(SIGINT);
  EXPECT_EQ(guest->Wait().signal, SIGINT);
}

}  // namespace
}  // namespace zerod
