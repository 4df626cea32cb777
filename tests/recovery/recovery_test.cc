// With the real rank, dropout and fp16: whatever happens to a reproducible job, it ends with the
// bits of a run that nothing disturbed.

#include <gmock/gmock.h>
#include <csignal>
#include <cstring>
#include <fstream>
#include <set>

#include "tests/client/train_fixture.h"
#include "tests/recovery/step_gate.h"
#include "tests/support/paths.h"

namespace zerod {
namespace {

constexpr int64_t kSteps = 20;
// Three saves have been ordered before it, and it follows none of them directly.
constexpr int64_t kDisturbed = 11;

class RecoveryTest : public TrainTest {
 protected:
  RecoveryTest() {
    ModelFixture model = ModelFixture::Gpt2();
    for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) model.config[key] = "0.1";
    model.Write(dir_ / "dropout");
    std::string text;
    for (int i = 0; i < 1500; ++i) absl::StrAppend(&text, i * i, " ");
    dir_.Write("squares.txt", text);
    dir_.Write(gated_rank_, absl::StrCat("#!/bin/sh\nZEROD_COORDINATOR=", gate_.address(),
                                         " exec '", Rank(), "'\n"));
    std::filesystem::permissions(gated_rank_, std::filesystem::perms::owner_all);
  }

  static std::string Rank() { return BuiltProgram("zerod-rank"); }

  // The loss scale starts too high and grows quickly, so steps overflow all along.
  Flags Job(Flags flags, const std::string& rank) const {
    flags.insert(flags.end(), {"--model",
                               dir_ / "dropout",
                               "--data",
                               dir_ / "squares.txt",
                               "--rank-program",
                               rank,
                               "--steps",
                               absl::StrCat(kSteps),
                               "--reproducible",
                               "--precision",
                               "fp16",
                               "--lr",
                               "0.003",
                               "--seq-len",
                               "16",
                               "--batch-size",
                               "8",
                               "--micro-batch-size",
                               "2",
                               "--set",
                               "fp16.initial_scale_power=20",
                               "--set",
                               "fp16.loss_scale_window=2",
                               "--set",
                               "fp16.hysteresis=1"});
    return With(flags);
  }

  // Returns once the job is in `step`, where it stays until the gate opens.
  std::unique_ptr<Process> StartUntil(int64_t step, Flags flags = {}) {
    if (std::ranges::count(flags, "--replicate-every") == 0)
      flags.insert(flags.end(), {"--checkpoint-every", "3", "--replicate-every", "off"});
    gate_.CloseAt(step);
    auto train = std::make_unique<Process>(TrainCommandLine(out_, Job(flags, gated_rank_)));
    gate_.AwaitRank();
    return train;
  }

  void GoOnUntil(int64_t step) {
    gate_.CloseAt(step);
    gate_.AwaitRank();
  }

  TrainRun Finish(Process& train) {
    gate_.Open();
    return FinishTrain(train, out_);
  }

  void ExpectUndisturbed(const TrainRun& run, int64_t recoveries,
                         const std::vector<std::string>& evidence) const {
    ASSERT_TRUE(Ended(run, 0, evidence));
    EXPECT_EQ(run.summary->recoveries, recoveries) << run.output();
    const TrainRun calm = RunTrain(dir_ / "calm", Job({}, Rank()));
    ASSERT_TRUE(Ended(calm, 0));
    ASSERT_EQ(calm.metrics.size(), kSteps);
    // On both sides of the disturbance, steps are applied and steps overflow.
    const std::vector<bool> skipped = calm.Column(&StepMetrics::skipped);
    EXPECT_EQ(std::set(skipped.begin(), skipped.begin() + kDisturbed).size(), 2);
    EXPECT_EQ(std::set(skipped.begin() + kDisturbed, skipped.end()).size(), 2);
    EXPECT_NE(calm.summary->weights_hash, "");
    EXPECT_EQ(run.summary->weights_hash, calm.summary->weights_hash);
    EXPECT_EQ(run.Column(&StepMetrics::step), calm.Column(&StepMetrics::step));
    for (const auto field : {&StepMetrics::loss, &StepMetrics::loss_scale, &StepMetrics::lr}) {
      EXPECT_EQ(run.Column(field), calm.Column(field));
    }
  }

  const std::filesystem::path gated_rank_ = dir_ / "gated-rank";
  StepGate gate_{[this]() -> std::optional<Endpoint> {
    Environment access = Access();
    if (access.empty()) return std::nullopt;
    return Endpoint{access[kCoordinatorVariable], access[kTokenVariable]};
  }};
};

TEST_F(RecoveryTest, AWorkerIsKilled) {
  const std::unique_ptr<Process> train = StartUntil(kDisturbed);
  kill(Find(*train, "--name worker-1"), SIGKILL);
  train->WaitForLine("Going on after step");
  ExpectUndisturbed(Finish(*train), 1,
                    {"worker-1 is gone", "Rolling back to the checkpoint of step"});
}

// With no checkpoint on disk.
const std::vector<std::string> kEveryStep = {"--replicate-every", "1"};

TEST_F(RecoveryTest, WithReplicasARankIsKilledAndThenAWorkerDuringACopy) {
  const std::unique_ptr<Process> train = StartUntil(5, kEveryStep);
  WaitForText("logs/worker-0.log", "a warm rank waits");
  EXPECT_TRUE(
      Ended(Steer({"status", "1"})->Wait(), 0, {"every 1 step; ", " of step 4", "at risk"}));
  kill(Find(*train, "zerod-rank"), SIGKILL);
  train->WaitForLine("Going on after step 4");
  gate_.CloseAtReplicaOf(kDisturbed);
  gate_.AwaitRank();
  kill(Find(*train, "--name worker-1"), SIGKILL);
  train->WaitForLine("Going on after step 10");
  const TrainRun run = Finish(*train);
  ExpectUndisturbed(
      run, 2, {"Rolling back to the replica of step 4", "Rolling back to the replica of step 10"});
  EXPECT_EQ(run.summary->repeated_steps, 1);
  const std::string log = Read("logs/worker-0.log");
  const size_t warm = log.find("waits, in process ") + std::strlen("waits, in ");
  EXPECT_TRUE(
      absl::StrContains(log, "generation 2, is " + log.substr(warm, log.find('\n', warm) - warm)))
      << log;
}

TEST_F(RecoveryTest, AReplicaThatIsLostOrDamagedGivesWayToTheCheckpoint) {
  const std::unique_ptr<Process> train =
      StartUntil(8, {"--replicate-every", "1", "--checkpoint-every", "4"});
  WaitForText("logs/server.log", "step 4: JOB_EVENT_KIND_SAVED");
  const pid_t workers[] = {Find(*train, "--name worker-0"), Find(*train, "--name worker-1")};
  for (const int signal : {SIGSTOP, SIGKILL}) {
    for (const pid_t worker : workers) kill(worker, signal);
  }
  train->WaitForLine("Going on after step 4");
  GoOnUntil(kDisturbed);
  WaitForText("logs/server.log", "step 8: JOB_EVENT_KIND_SAVED");
  // The two workers share the pages.
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(
           absl::StrCat("/proc/", Find(*train, "--name worker-0"), "/fd"))) {
    std::error_code closed;
    if (!absl::StrContains(std::filesystem::read_symlink(file, closed).native(), "zerod-replica"))
      continue;
    std::fstream(file).seekp(static_cast<int64_t>(std::filesystem::file_size(file) / 2))
        << "damage";
  }
  kill(Find(*train, "zerod-rank"), SIGKILL);
  train->WaitForLine("Going on after step 8");
  const TrainRun run = Finish(*train);
  ExpectUndisturbed(run, 2,
                    {"Too many workers are lost for the replica of step 7 to be whole",
                     "the replica of step 10 cannot be read", "does not match"});
  EXPECT_EQ(run.summary->repeated_steps, 3 + 2);
}

using ShortLeaseRecoveryTest = RecoveryTest;

// With a worker that `train` did not start, and so does not kill when it freezes. It holds rank 0.
TEST_F(ShortLeaseRecoveryTest, AWorkerIsStoppedAndLaterContinued) {
  const std::unique_ptr<Process> train = StartUntil(2, {"--workers", "1", "--lease", "5"});
  const std::unique_ptr<Process> guest =
      Steer({"worker", "--root", dir_.path(), "--name", "guest", "--rank-program", gated_rank_});
  guest->WaitForLine("joined");
  ASSERT_TRUE(Ended(Steer({"resize", "1", "2"})->Wait(), 0));
  GoOnUntil(kDisturbed);
  guest->SignalGroup(SIGSTOP);
  train->WaitForLine("with 1 worker");
  GoOnUntil(kDisturbed + 4);
  guest->SignalGroup(SIGCONT);
  guest->WaitForLine("joined");
  const TrainRun run = Finish(*train);
  ExpectUndisturbed(run, 1, {"guest is frozen", "Rolling back to the checkpoint of step"});
  EXPECT_EQ(run.metrics.at(kDisturbed).workers, 1);
  EXPECT_EQ(run.metrics.back().workers, 2);
}

TEST_F(RecoveryTest, TheCoordinatorIsKilled) {
  const std::unique_ptr<Process> train = StartUntil(kDisturbed);
  kill(Find(*train, "zerod-server"), SIGKILL);
  const TrainRun run = Finish(*train);
  ExpectUndisturbed(run, 0, {"the coordinator was killed by signal 9"});
  EXPECT_FALSE(absl::StrContains(run.out, "Going on after"));
}

TEST_F(RecoveryTest, EverythingIsKilledAndTheCommandIsRunAgain) {
  const std::unique_ptr<Process> train = StartUntil(kDisturbed);
  train->SignalGroup(SIGKILL);
  ASSERT_TRUE(Ended(FinishTrain(*train, out_), 128 + SIGKILL));
  ExpectUndisturbed(RunTrain(out_, Job({"--checkpoint-every", "3"}, Rank())), 1,
                    {"Resuming after step"});
}

TEST_F(RecoveryTest, TwoWorkersBecomeThreeAndThenOneWithoutTheDisk) {
  const std::unique_ptr<Process> train = StartUntil(5, {"--replicate-every", "100"});
  ASSERT_TRUE(Ended(Steer({"resize", "1", "3"})->Wait(), 0));
  WaitForText("logs/server.log", "worker-2 joined");
  GoOnUntil(kDisturbed);
  ASSERT_TRUE(Ended(Steer({"resize", "1", "1"})->Wait(), 0));
  const TrainRun run = Finish(*train);
  ExpectUndisturbed(run, 0, {"after step 5 with 3 workers", "after step 11 with 1 worker"});
  EXPECT_THAT(FileSystem::Real().List(out_ / "checkpoints").value(),
              testing::ElementsAre("step-20"));
  for (const StepMetrics& step : run.metrics) {
    EXPECT_EQ(step.workers, step.step <= 5 ? 2 : step.step <= kDisturbed ? 3 : 1) << step.step;
  }
}

TEST_F(RecoveryTest, WithItsStateOnDiskARankIsKilledAndTwoWorkersBecomeThree) {
  const std::unique_ptr<Process> train =
      StartUntil(kDisturbed, {"--replicate-every", "1", "--checkpoint-every", "3", "--stage", "3",
                              "--nvme-path", dir_ / "nvme", "--set",
                              "zero_optimization.stage3_param_persistence_threshold=100"});
  kill(Find(*train, "zerod-rank"), SIGKILL);
  train->WaitForLine("Going on after step");
  GoOnUntil(kDisturbed + 2);
  ASSERT_TRUE(Ended(Steer({"resize", "1", "3"})->Wait(), 0));
  WaitForText("logs/server.log", "worker-2 joined");
  ExpectUndisturbed(
      Finish(*train), 1,
      {"with 3 workers", "the job makes no replicas: the state is offloaded to disk"});
  EXPECT_TRUE(std::filesystem::is_empty(dir_ / "nvme"));
}

TEST_F(RecoveryTest, ItStopsAndResumesAtAnotherStageWithOffload) {
  const std::unique_ptr<Process> train = StartUntil(kDisturbed, {"--stage", "1"});
  train->SignalGroup(SIGINT);
  train->WaitForLine("Stopping after this step");
  ASSERT_TRUE(Ended(Finish(*train), 128 + SIGINT, {"ZeRO stage 1", "resumes after step 11"}));
  const Flags offload = {"--stage", "3",
                         "--set",   "zero_optimization.stage3_param_persistence_threshold=0",
                         "--set",   "zero_optimization.offload_optimizer.device=cpu",
                         "--set",   "zero_optimization.offload_param.device=cpu"};
  ExpectUndisturbed(RunTrain(out_, Job(offload, Rank())), 0,
                    {"ZeRO stage 3", "Resuming after step 11"});
}

}  // namespace
}  // namespace zerod
