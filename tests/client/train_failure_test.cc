// Processes that die or freeze, and signals to `train`. FinishTrain() checks that none is left.

#include <sys/resource.h>

#include <csignal>
#include <optional>

#include "absl/time/clock.h"
#include "tests/client/train_fixture.h"
#include "tests/support/blocked_output.h"

namespace zerod {
namespace {

using FailureTest = TrainTest;
using ShortLeaseFailureTest = TrainTest;

constexpr char kShortLease[] = "2";

TEST_F(FailureTest, AFaultThatRepeatsFailsTheJobWithItsWorkerCauseAndLog) {
  for (const auto& [action, cause] : {std::pair{"kill", "was killed by signal 9 (SIGKILL)"},
                                      {"exit", "exited with status 7: the last words"},
                                      {"quit", "exited with status 0 before the job's end"},
                                      {"fail", "failed: out of memory"}}) {
    const TrainRun run = Train({"--steps", "5"}, {{"FAKE_EVENTS", std::string("1:3:") + action}});
    EXPECT_TRUE(Ended(run, 1,
                      {std::string("rank 1 on worker-1 ") + cause, out_ / "logs/rank-1.log",
                       "Step 3 was attempted 3 times"}));
    EXPECT_EQ(run.metrics.size(), 2);
    EXPECT_FALSE(run.summary);
  }
}

TEST_F(FailureTest, ARankThatFindsTheInputWrongIsNotTriedAgain) {
  EXPECT_TRUE(Ended(Train({}, {{"FAKE_EVENTS", "0:1:invalid@1"}}), 2, {"a row is wrong"}));
}

TEST_F(FailureTest, ARankThatDiesBeforeItJoinsEndsItsPeersWait) {
  EXPECT_TRUE(Ended(Train({}, {{"FAKE_EVENTS", "0:0:exit"}}), 1, {"rank 0 on worker-0 exited"}));
}

TEST_F(FailureTest, ARankProgramThatCannotRunIsNamed) {
  const std::filesystem::path program = dir_.Write("not-a-program", "text");
  std::filesystem::permissions(program, std::filesystem::perms::owner_all);
  EXPECT_TRUE(Ended(Train({"--rank-program", program}), 1, {"did not start", program}));
}

TEST_F(FailureTest, TheRootCauseReplacesAnEarlierLossOfAPeer) {
  const TrainRun run = Train({}, {{"FAKE_EVENTS", "0:2:lose-peer,1:2:nap,1:2:exit"}});
  EXPECT_TRUE(Ended(run, 1, {"rank 1 on worker-1 exited with status 7"}));
  EXPECT_FALSE(absl::StrContains(run.output(), "connection reset"));
}

TEST_F(ShortLeaseFailureTest, ALostPeerWithNoCauseStillEndsTheGeneration) {
  EXPECT_TRUE(Completed(Train({"--lease", kShortLease}, {{"FAKE_EVENTS", "0:2:lose-peer@1"}}), 3,
                        {"rank 0 on worker-0 lost a peer: connection reset"}));
}

TEST_F(FailureTest, ARollbackRestoresTheLossScaleAndLeavesEachStepOnce) {
  const TrainRun run =
      Train({"--steps", "7", "--checkpoint-every", "3", "--precision", "fp16", "--set",
             "fp16.initial_scale_power=8", "--set", "fp16.hysteresis=1"},
            {{"FAKE_STEPS", ".i.ii.."}, {"FAKE_EVENTS", "1:3:kill@1,0:6:fail@2,0:8:exit@3"}});
  ASSERT_TRUE(Completed(
      run, 7, {"Rolling back to the start", "checkpoint of step 3", "checkpoint of step 7"}));
  EXPECT_EQ(run.Column(&StepMetrics::loss_scale),
            (std::vector<double>{256, 256, 128, 128, 64, 32, 32}));
  EXPECT_EQ(run.summary->recoveries, 3);
  EXPECT_EQ(run.summary->skipped_steps, 3);
  EXPECT_EQ(run.summary->final_loss, 1.0 / 21);
}

TEST_F(FailureTest, AKilledWorkerIsReplacedBeforeTheJobGoesOn) {
  const std::unique_ptr<Process> train = StartHeld({"--checkpoint-every", "2"});
  train->WaitForLine("Saved step 2");
  kill(Find(*train, "--name worker-1"), SIGKILL);
  EXPECT_EQ(train->WaitForLine("Going on"), "Going on after step 2 with 2 workers");
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  ASSERT_TRUE(Completed(run, 5, {"worker-1 was killed by signal 9", out_ / "logs/worker-1.log"}));
  EXPECT_EQ(run.summary->recoveries, 1);
}

TEST_F(FailureTest, AKilledCoordinatorCostsNoStepAtAnyPointOfAGeneration) {
  // While ranks meet, report, leave and finish, one of them waits in its call.
  Process train(TrainCommandLine(out_, With({"--steps", "5", "--workers", "3"})),
                {{"FAKE_EVENTS", "0:0:hold,0:3:hold,0:-3:hold,0:6:hold"},
                 {"FAKE_RELEASE", dir_ / "release"}});
  const auto kill_at = [&](int hold) {
    WaitForText("logs/rank-0.log", absl::StrCat("holding before step ", hold));
    WaitForText("state/coordinator.env", "ZEROD_TOKEN");
    if (hold == 0) WaitForText("logs/rank-1.log", "has met");
    if (hold == 3) {
      EXPECT_TRUE(Ended(Steer({"resize", "1", "2"})->Wait(), 0));
    }
    kill(Find(train, "zerod-server"), SIGKILL);
    Release(hold);
  };
  for (const int hold : {0, 3, -3, 6}) kill_at(hold);
  const TrainRun run = FinishTrain(train, out_);
  ASSERT_TRUE(
      Completed(run, 5, {"the coordinator was killed by signal 9", out_ / "logs/server.log"}));
  EXPECT_EQ(run.Column(&StepMetrics::workers), (std::vector<int>{3, 3, 3, 2, 2}));
  EXPECT_EQ(run.summary->recoveries, 0) << run.output();
}

TEST_F(FailureTest, ARankThatDiesWhileTheCoordinatorIsDownIsNoticed) {
  const std::unique_ptr<Process> train = StartHeld({"--lease", "1000"}, "0:3:exit@1");
  WaitForText("logs/rank-0.log", "holding before step 3");
  train->Signal(SIGSTOP);  // So that the coordinator stays down.
  kill(Find(*train, "zerod-server"), SIGKILL);
  WaitForText("logs/worker-0.log", "waiting for the coordinator");
  Release();
  WaitForText("logs/worker-0.log", "exited with status 7");
  train->Signal(SIGCONT);
  EXPECT_TRUE(Completed(FinishTrain(*train, out_), 5, {"rank 0 on worker-0 exited with status 7"}));
}

TEST_F(ShortLeaseFailureTest, ACoordinatorThatCannotStartAgainEndsTrain) {
  const std::unique_ptr<Process> train = StartHeld({"--lease", kShortLease});
  dir_.Write(out_ / "state/db/FORMAT", "torn");
  kill(Find(*train, "zerod-server"), SIGKILL);
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 1, {"has no version", "died 5 times"}));
}

TEST_F(FailureTest, MetricsThatCannotBeWrittenForAWhileEndUpWhole) {
  Flags argv = TrainCommandLine(out_, With({"--steps", "5"}));
  argv.insert(argv.begin(), {"/bin/sh", "-c", R"(trap '' XFSZ; exec "$0" "$@")"});
  Process train(argv, {{"FAKE_EVENTS", "0:3:hold,0:6:hold"}, {"FAKE_RELEASE", dir_ / "release"}});
  train.WaitForLine("step 2/5");
  // A limit on the size of a file stands in for a full disk. It cuts the next line short.
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit full{Read("metrics.jsonl").size() + 20, before.rlim_max};
  ASSERT_EQ(prlimit(train.pid(), RLIMIT_FSIZE, &full, nullptr), 0);
  Release(3);
  train.WaitForLine("step 5/5");
  ASSERT_EQ(prlimit(train.pid(), RLIMIT_FSIZE, &before, nullptr), 0);
  Release();
  EXPECT_TRUE(Completed(FinishTrain(train, out_), 5, {"warning: cannot write"}));
}

TEST_F(FailureTest, MetricsThatAreDeletedOrCutAreCompletedWithTheNextStep) {
  ASSERT_TRUE(Completed(Train({"--steps", "1"}), 1));
  const std::unique_ptr<Process> train = StartHeld({}, "0:4:hold,0:6:hold");
  const std::filesystem::path metrics = out_ / "metrics.jsonl";
  std::filesystem::remove(metrics);
  Release(3);
  train->WaitForLine("step 3/5");
  const std::string three_steps = Read("metrics.jsonl");
  EXPECT_EQ(std::ranges::count(three_steps, '\n'), 3);
  std::filesystem::resize_file(metrics, three_steps.size() / 2);
  Release(4);
  train->WaitForLine("step 5/5");
  EXPECT_TRUE(Read("metrics.jsonl").starts_with(three_steps));
  std::filesystem::remove(metrics);
  Release();
  EXPECT_TRUE(Completed(FinishTrain(*train, out_), 5));
}

TEST_F(FailureTest, WithItsStandardStreamsClosedItWritesNoTextIntoItsFiles) {
  Flags argv = TrainCommandLine(out_, With({}));
  argv.insert(argv.begin(), {"/bin/sh", "-c", R"(exec "$0" "$@" <&- >&- 2>&-)"});
  Process train(argv);
  EXPECT_TRUE(Completed(FinishTrain(train, out_), 3));
  for (const auto& [name, content] : Snapshot()) {
    EXPECT_FALSE(absl::StrContains(content, "Live page")) << name;
  }
}

TEST_F(FailureTest, AFullPipeForItsOutputHoldsUpNeitherRecoveryNorMetricsNorAStop) {
  const std::unique_ptr<Process> train = StartHeld({}, "0:4:hold");
  std::optional<BlockedOutput> pager(train->pid());
  Release(3);
  WaitForText("metrics.jsonl", R"("step": 3,)");
  kill(Find(*train, "--name worker-1"), SIGKILL);
  WaitForText("logs/worker-1.log", "generation 2");
  ASSERT_TRUE(Ended(Steer({"wait", "1", "--step", "3"})->Wait(), 0));
  train->Signal(SIGTERM);
  while (!absl::StrContains(Steer({"status", "1"})->Wait().out, "about to pause")) continue;
  Release();
  while (train->Group().contains(train->pid())) absl::SleepFor(absl::Milliseconds(20));
  pager.reset();
  const TrainRun run = FinishTrain(*train, out_);
  EXPECT_TRUE(Ended(run, 128 + SIGTERM, {"resumes after step 4"}));
  EXPECT_EQ(run.metrics.size(), 4);
}

TEST_F(FailureTest, UnderNohupAHangUpChangesNothing) {
  const auto before = std::signal(SIGHUP, SIG_IGN);
  const std::unique_ptr<Process> train = StartHeld();
  std::signal(SIGHUP, before);
  train->SignalGroup(SIGHUP);
  Release();
  EXPECT_TRUE(Completed(FinishTrain(*train, out_), 5));
}

TEST_F(FailureTest, AWorkerThatKeepsDyingIsSetAsideAndTheJobGoesOnWithoutIt) {
  const std::unique_ptr<Process> train = StartHeld({"--checkpoint-every", "2"});
  train->WaitForLine("Saved step 2");
  // With no step between them, the fifth death is one too many for `train` as well.
  pid_t worker = 0;
  for (int death = 1; death <= 5; ++death) {
    for (const pid_t dead = worker; worker == dead; absl::SleepFor(absl::Milliseconds(5))) {
      for (const auto& [pid, command] : train->Group()) {
        if (absl::StrContains(command, "--name worker-1")) worker = pid;
      }
    }
    kill(worker, SIGKILL);
    if (death <= 2) train->WaitForLine(death == 1 ? "with 2 workers" : "with 1 worker");
  }
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  ASSERT_TRUE(Completed(run, 5, {"worker-1 is set aside for 1m", "Starting it again in 1m"}));
  EXPECT_EQ(run.metrics.back().workers, 1);
}

TEST_F(ShortLeaseFailureTest, AFrozenRankIsReplaced) {
  EXPECT_TRUE(Completed(Train({"--lease", kShortLease}, {{"FAKE_EVENTS", "1:2:freeze@1"}}), 3,
                        {"rank 1 on worker-1 is frozen"}));
}

TEST_F(ShortLeaseFailureTest, AFrozenWorkerIsReplaced) {
  const std::unique_ptr<Process> train = StartHeld({"--lease", kShortLease});
  kill(Find(*train, "--name worker-1"), SIGSTOP);
  train->WaitForLine("Going on after step 0");
  Release();
  EXPECT_TRUE(Completed(FinishTrain(*train, out_), 5, {"worker-1 was frozen"}));
}

TEST_F(ShortLeaseFailureTest, AFrozenCoordinatorIsReplaced) {
  const std::unique_ptr<Process> train = StartHeld({"--lease", kShortLease});
  kill(Find(*train, "zerod-server"), SIGSTOP);
  Release();
  const TrainRun run = FinishTrain(*train, out_);
  ASSERT_TRUE(Completed(run, 5, {"the coordinator was frozen"}));
  EXPECT_EQ(run.summary->recoveries, 0);
}

TEST_F(ShortLeaseFailureTest, NeitherCtrlZNorALongStepIsAFreeze) {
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

TEST_F(FailureTest, KillingTrainLeavesNoProcess) {
  const std::unique_ptr<Process> train = StartHeld();
  kill(Find(*train, "--name worker-0"), SIGSTOP);  // It can do nothing for its rank.
  train->Signal(SIGKILL);
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 128 + SIGKILL));
}

}  // namespace
}  // namespace zerod
