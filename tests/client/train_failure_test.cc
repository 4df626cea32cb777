// Processes that die or freeze, and signals to `train`. FinishTrain() checks that none is left.

#include <csignal>

#include "absl/time/clock.h"
#include "tests/client/train_fixture.h"

namespace zerod {
namespace {

using FailureTest = TrainTest;

// Long enough that a busy machine raises no false alarm.
constexpr char kShortLease[] = "2";

TEST_F(FailureTest, ARanksDeathNamesItsWorkerCauseAndLog) {
  for (const auto& [action, cause] : {std::pair{"kill", "was killed by signal 9 (SIGKILL)"},
                                      {"exit", "exited with status 7: the last words"},
                                      {"quit", "exited with status 0 before the job's end"},
                                      {"fail", "failed: out of memory"}}) {
    const TrainRun run = Train({"--steps", "5"}, {{"FAKE_EVENTS", std::string("1:3:") + action}});
    EXPECT_TRUE(
        Ended(run, 1, {std::string("rank 1 on worker-1 ") + cause, out_ / "logs/rank-1.log"}));
    EXPECT_EQ(run.metrics.size(), 2);
    EXPECT_FALSE(run.summary);
  }
}

TEST_F(FailureTest, ARankThatFindsTheInputWrongMakesTheStatusTwo) {
  EXPECT_TRUE(Ended(Train({}, {{"FAKE_EVENTS", "0:1:invalid"}}), 2, {"a row is wrong"}));
}

TEST_F(FailureTest, ARankThatDiesBeforeItJoinsEndsItsPeersWait) {
  EXPECT_TRUE(Ended(Train({}, {{"FAKE_EVENTS", "0:0:exit"}}), 1, {"rank 0 on worker-0 exited"}));
}

TEST_F(FailureTest, ARankProgramThatCannotRunIsNamed) {
  const std::filesystem::path program = dir_.Write("not-a-program", "text");
  std::filesystem::permissions(program, std::filesystem::perms::owner_all);
  EXPECT_TRUE(Ended(Train({"--rank-program", program}), 1, {"did not start", program}));
}

TEST_F(FailureTest, TheFirstCauseReplacesAnEarlierEcho) {
  const TrainRun run = Train({}, {{"FAKE_EVENTS", "0:2:echo,1:2:nap,1:2:exit"}});
  EXPECT_TRUE(Ended(run, 1, {"rank 1 on worker-1 exited with status 7"}));
  EXPECT_FALSE(absl::StrContains(run.output(), "connection reset"));
}

TEST_F(FailureTest, AnEchoWithNoCauseStillEndsTheJob) {
  EXPECT_TRUE(Ended(Train({"--lease", kShortLease}, {{"FAKE_EVENTS", "0:2:echo"}}), 1,
                    {"rank 0 on worker-0 lost a peer: connection reset"}));
}

TEST_F(FailureTest, AKilledWorkerIsNamedWithItsSignal) {
  const std::unique_ptr<Process> train = StartHeld();
  kill(Find(*train, "--name worker-1"), SIGKILL);
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 1,
                    {"worker-1 was killed by signal 9", out_ / "logs/worker-1.log"}));
}

TEST_F(FailureTest, AKilledCoordinatorEndsTrainAndLosesNoMetrics) {
  const std::unique_ptr<Process> train = StartHeld();
  kill(Find(*train, "zerod-server"), SIGKILL);
  const TrainRun run = FinishTrain(*train, out_);
  EXPECT_TRUE(Ended(run, 1, {"the coordinator was killed by signal 9", out_ / "logs/server.log"}));
  EXPECT_EQ(run.metrics.size(), 2);
}

TEST_F(FailureTest, AFrozenRankFailsTheJob) {
  EXPECT_TRUE(Ended(Train({"--lease", kShortLease}, {{"FAKE_EVENTS", "1:2:freeze"}}), 1,
                    {"rank 1 on worker-1 is frozen"}));
}

TEST_F(FailureTest, AFrozenWorkerFailsTheJob) {
  const std::unique_ptr<Process> train = StartHeld({"--lease", kShortLease});
  kill(Find(*train, "--name worker-1"), SIGSTOP);
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 1, {"failed: worker-1 is frozen"}));
}

TEST_F(FailureTest, AFrozenCoordinatorEndsTrain) {
  const std::unique_ptr<Process> train = StartHeld({"--lease", kShortLease});
  kill(Find(*train, "zerod-server"), SIGSTOP);
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 1, {"the coordinator was frozen"}));
}

TEST_F(FailureTest, NeitherCtrlZNorALongStepIsAFreeze) {
  const std::unique_ptr<Process> train = StartHeld({"--lease", kShortLease});
  train->SignalGroup(SIGSTOP);
  absl::SleepFor(absl::Seconds(3));
  train->SignalGroup(SIGCONT);
  absl::SleepFor(absl::Seconds(3));
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  ASSERT_TRUE(Ended(run, 0));
  EXPECT_GT(run.metrics[2].seconds, 6);
}

TEST_F(FailureTest, CtrlCAndSigtermStopEveryProcessBeforeTrainEnds) {
  for (const int signal : {SIGINT, SIGTERM}) {
    const std::unique_ptr<Process> train = StartHeld();
    signal == SIGINT ? train->SignalGroup(signal) : train->Signal(signal);
    EXPECT_EQ(train->Wait().signal, signal);
    EXPECT_TRUE(train->Group().empty());
    const TrainRun run = FinishTrain(*train, out_);
    EXPECT_TRUE(Ended(run, 128 + signal, {"stopped after 2 steps"}));
    EXPECT_EQ(run.metrics.size(), 2);
  }
}

TEST_F(FailureTest, KillingTrainLeavesNoProcess) {
  const std::unique_ptr<Process> train = StartHeld();
  kill(Find(*train, "--name worker-0"), SIGSTOP);  // It can do nothing for its rank.
  train->Signal(SIGKILL);
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 128 + SIGKILL));
}

}  // namespace
}  // namespace zerod
