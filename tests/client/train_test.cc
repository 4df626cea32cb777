// Jobs that run: what they write and show, and what the coordinator decides for them.

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "host/host.h"
#include "tests/client/train_fixture.h"

namespace zerod {
namespace {

using Scales = std::vector<double>;

int Occurrences(const std::string& text, std::string_view part) {
  return static_cast<int>(std::vector<std::string>(absl::StrSplit(text, part)).size()) - 1;
}

TEST_F(TrainTest, AJobLeavesItsMetricsSummaryAndLogs) {
  const TrainRun run =
      Train({"--steps", "3", "--workers", "3", "--threads", "5", "--precision", "fp32", "--stage",
             "3", "--micro-batch-size", "2", "--no-shuffle", "--export-dtype", "bf16"});
  ASSERT_TRUE(Ended(run, 0,
                    {"ZeRO stage 3, fp32, 3 workers of 5 threads, 3 steps of 512 tokens",
                     "step 3/3  loss 0.1111", "The model is in " + (out_ / "model").native()}));
  EXPECT_EQ(run.err, "");
  EXPECT_EQ(run.Column(&StepMetrics::step), (std::vector<int64_t>{1, 2, 3}));
  EXPECT_EQ(run.Column(&StepMetrics::loss), (std::vector<double>{1.0 / 3, 1.0 / 6, 1.0 / 9}));
  for (const StepMetrics& step : run.metrics) {
    EXPECT_EQ(step.grad_norm, std::sqrt(3.0));
    EXPECT_EQ(step.loss_scale, 1);
    EXPECT_EQ(step.tokens, 8);
    EXPECT_EQ(step.workers, 3);
    EXPECT_GT(step.lr, 0);
    EXPECT_GT(step.seconds, 0);
    EXPECT_FALSE(step.skipped);
  }
  ASSERT_TRUE(run.summary);
  EXPECT_EQ(run.summary->steps, 3);
  EXPECT_EQ(run.summary->skipped_steps, 0);
  EXPECT_EQ(run.summary->recoveries, 0);
  EXPECT_EQ(run.summary->final_loss, 1.0 / 9);
  EXPECT_EQ(run.summary->weights_hash, "hash of rank 0");
  EXPECT_EQ(run.summary->peak_rss_bytes, (std::vector<int64_t>{1000, 1001, 1002}));
  EXPECT_TRUE(Read("logs/rank-2.log")
                  .starts_with("OMP_NUM_THREADS=5 MKL_NUM_THREADS=5 shuffle=false export=bf16"));
}

TEST_F(TrainTest, EpochsAndSeqLenSetTheNumberOfSteps) {
  // 1,280 tokens are 40 rows of 32.
  const TrainRun run = Train({"--epochs", "2", "--seq-len", "32", "--batch-size", "10"});
  ASSERT_TRUE(Ended(run, 0));
  EXPECT_EQ(run.metrics.size(), 8);
}

TEST_F(TrainTest, ReproducibleJobsDefaultToOneThread) {
  EXPECT_TRUE(Ended(Train({"--workers", "1", "--reproducible"}), 0, {"1 worker of 1 thread,"}));
  std::filesystem::remove_all(out_);
  EXPECT_TRUE(Ended(Train({"--workers", "1"}), 0,
                    {absl::StrCat("1 worker of ", InspectHost().cores, " thread")}));
}

TEST_F(TrainTest, ThePlanSaysThatFp8IsEmulated) {
  EXPECT_TRUE(Ended(Train({"--precision", "bf16", "--set", "fp8.enabled=true"}), 0,
                    {"FP8 (emulated on CPUs)"}));
}

TEST_F(TrainTest, AWarningIsShownOnce) {
  const TrainRun run = Train({"--config", dir_.Write("config.json", R"({"train_batch_size": 4})")});
  ASSERT_TRUE(Ended(run, 0, {"zerod: warning: "}));
  EXPECT_EQ(Occurrences(run.output(), "AdamW"), 1) << run.output();
}

class LossScaleTest : public TrainTest {
 protected:
  TrainRun Fp16(const std::string& steps, const Flags& settings) const {
    Flags flags = {"--precision", "fp16", "--steps", absl::StrCat(steps.size())};
    for (const std::string& setting : settings)
      flags.insert(flags.end(), {"--set", "fp16." + setting});
    return Train(flags, {{"FAKE_STEPS", steps}});
  }
};

TEST_F(LossScaleTest, CleanStepsDoubleItEveryWindow) {
  const TrainRun run = Fp16(".......", {"initial_scale_power=8", "loss_scale_window=2"});
  ASSERT_TRUE(Ended(run, 0));
  EXPECT_EQ(run.Column(&StepMetrics::loss_scale), (Scales{256, 256, 256, 512, 512, 1024, 1024}));
  EXPECT_EQ(run.Column(&StepMetrics::grad_norm), Scales(7, std::sqrt(2.0)));
}

TEST_F(LossScaleTest, EightOverflowsTakeItToOne) {
  const TrainRun run =
      Fp16("iiniinin.", {"initial_scale_power=8", "loss_scale_window=2", "hysteresis=1"});
  ASSERT_TRUE(Ended(run, 0, {"9 steps (8 skipped)"}));
  EXPECT_EQ(run.Column(&StepMetrics::loss_scale), (Scales{256, 128, 64, 32, 16, 8, 4, 2, 1}));
  EXPECT_EQ(run.summary->skipped_steps, 8);
}

TEST_F(LossScaleTest, ItFallsRisesAndFallsAgain) {
  const TrainRun run =
      Fp16("ii...i.", {"initial_scale_power=8", "loss_scale_window=2", "hysteresis=1"});
  ASSERT_TRUE(Ended(run, 0));
  EXPECT_EQ(run.Column(&StepMetrics::loss_scale), (Scales{256, 128, 64, 64, 64, 128, 64}));
}

TEST_F(LossScaleTest, ConsecutiveHysteresisRefillsOnEachCleanStep) {
  EXPECT_EQ(Fp16("i.i.", {"initial_scale_power=8", "consecutive_hysteresis=true"})
                .Column(&StepMetrics::loss_scale),
            (Scales{256, 256, 256, 256}));
  std::filesystem::remove_all(out_);
  EXPECT_EQ(Fp16("i.i.", {"initial_scale_power=8"}).Column(&StepMetrics::loss_scale),
            (Scales{256, 256, 256, 128}));
}

TEST_F(LossScaleTest, AnOverflowAtTheMinimumFailsTheJobWithALead) {
  const TrainRun run =
      Fp16("iiiiiiiii", {"initial_scale_power=4", "hysteresis=2", "min_loss_scale=1"});
  EXPECT_TRUE(
      Ended(run, 1, {"the job failed: at step 6", "rank 1", "fake.weight", "loss was finite"}));
  EXPECT_EQ(run.Column(&StepMetrics::loss_scale), (Scales{16, 16, 8, 4, 2, 1}));
  EXPECT_EQ(run.Column(&StepMetrics::skipped), std::vector<bool>(6, true));
  EXPECT_FALSE(run.summary);
}

TEST_F(TrainTest, TheFirstSkipIsExplainedAndTheRestAreCounted) {
  const TrainRun run = Train({"--precision", "bf16", "--steps", "5"}, {{"FAKE_STEPS", ".Lnt."}});
  ASSERT_TRUE(Ended(run, 0, {"step 2 was skipped: rank 1", "fake.weight", "left  3 skipped"}));
  EXPECT_EQ(Occurrences(run.output(), "was skipped"), 1);
  EXPECT_EQ(run.Column(&StepMetrics::skipped), (std::vector<bool>{false, true, true, true, false}));
  EXPECT_TRUE(absl::StrContains(Read("metrics.jsonl"), R"("step": 2, "loss": null)"));
  EXPECT_TRUE(std::isnan(run.metrics[2].grad_norm));
  EXPECT_EQ(run.metrics[4].lr, run.metrics[1].lr);
}

TEST_F(TrainTest, TooManySkipsInARowFailTheJob) {
  const TrainRun run =
      Train({"--precision", "bf16", "--steps", "9", "--set", "zerod.max_consecutive_skips=4"},
            {{"FAKE_STEPS", "nnnnnnnnn"}});
  EXPECT_TRUE(Ended(run, 1, {"4 steps in a row were skipped"}));
  EXPECT_EQ(run.metrics.size(), 4);
}

TEST_F(TrainTest, AProxyInTheEnvironmentGetsNoCall) {
  const int proxy = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(proxy, reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(listen(proxy, 16), 0);
  ASSERT_EQ(getsockname(proxy, reinterpret_cast<sockaddr*>(&address), &size), 0);
  const std::string url = absl::StrCat("http://127.0.0.1:", ntohs(address.sin_port));
  EXPECT_TRUE(Ended(Train({}, {{"grpc_proxy", url},
                               {"http_proxy", url},
                               {"https_proxy", url},
                               {"no_proxy", ""},
                               {"no_grpc_proxy", ""}}),
                    0));
  EXPECT_EQ(accept(proxy, nullptr, nullptr), -1);
  close(proxy);
}

TEST_F(TrainTest, TheTokenIsInNoCommandLineAndOnlyInItsOwnersFile) {
  const std::unique_ptr<Process> train = StartHeld();
  const pid_t server = Find(*train, "zerod-server");
  std::ifstream environment(absl::StrCat("/proc/", server, "/environ"));
  std::string token;
  for (std::string entry; std::getline(environment, entry, '\0');) {
    if (entry.starts_with("ZEROD_TOKEN=")) token = entry.substr(entry.find('=') + 1);
  }
  ASSERT_EQ(token.size(), 32);
  EXPECT_EQ(Access()["ZEROD_TOKEN"], token);
  EXPECT_EQ(std::filesystem::status(out_ / "state/coordinator.env").permissions(),
            std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
  EXPECT_EQ(train->Group().size(), 6);
  for (const auto& [pid, command] : train->Group()) EXPECT_EQ(Occurrences(command, token), 0);
  Release();
  ASSERT_TRUE(Ended(FinishTrain(*train, out_), 0));
  for (const auto& [name, content] : Snapshot()) EXPECT_EQ(Occurrences(content, token), 0) << name;
}

TEST(HostTest, TheTightestCgroupLimitCounts) {
  const TempDir mount;
  mount.Write("a/cpu.max", "350000 100000\n");
  mount.Write("a/memory.max", "max\n");
  mount.Write("a/b/cpu.max", "max 100000\n");
  mount.Write("a/b/memory.max", "4096\n");
  mount.Write("cpu,cpuacct/c/cpu.cfs_quota_us", "50000\n");
  mount.Write("cpu,cpuacct/c/cpu.cfs_period_us", "100000\n");
  mount.Write("cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  mount.Write("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  mount.Write("memory/memory.limit_in_bytes", "8192\n");
  mount.Write("a/b/memory.stat", "anon 1000\nfile 3000\nanon_thp 7\n");
  const CgroupLimits v2 = ReadCgroupLimits(mount.path(), "0::/a/b\n");
  EXPECT_EQ(v2.cores, 3);
  EXPECT_EQ(v2.memory_bytes, 4096);
  EXPECT_EQ(v2.spare_memory_bytes, 3096);
  const CgroupLimits v1 = ReadCgroupLimits(mount.path(), "4:cpu,cpuacct:/c\n3:memory:/c\n");
  EXPECT_EQ(v1.cores, 1);
  EXPECT_EQ(v1.memory_bytes, 8192);
  EXPECT_EQ(ReadCgroupLimits(mount.path(), "4:cpu,cpuacct:/\n").cores, std::nullopt);
}

}  // namespace
}  // namespace zerod
