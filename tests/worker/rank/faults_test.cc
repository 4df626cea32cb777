// Gradients that are not finite, bad disks, and memory while loading, through a real coordinator
// and real ranks. See faulty_rank.cc.

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "tests/support/paths.h"
#include "tests/worker/rank/tiny_job.h"

namespace zerod {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Overflow : public testing::Test {
 protected:
  // A step for each letter of `faults`.
  TrainRun Run(const std::string& precision, const std::string& faults, int stage = 2) {
    return job_.Try(precision + R"(, "train_batch_size": 4, "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW"},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-4, "warmup_max_lr": 1e-3,
                      "warmup_num_steps": 10, "warmup_type": "linear"}})",
                    absl::StrCat("--workers 2 --stage ", stage, " --steps ", faults.size(),
                                 " --rank-program ", BuiltProgram("faulty_rank")),
                    {{"FAULTS", faults}});
  }

  // The scale that each step used.
  std::vector<double> Scales(const std::string& keys, const std::string& faults) {
    const TrainRun run =
        Run(R"("fp16": {"enabled": true, "initial_scale_power": 8, "loss_scale_window": 2)" + keys +
                "}",
            faults);
    EXPECT_EQ(run.exit_code, 0) << run.output();
    for (const StepMetrics& step : run.metrics) {
      EXPECT_EQ(step.skipped, faults.at(step.step - 1) != '.') << step.step;
    }
    return run.Column(&StepMetrics::loss_scale);
  }

  TinyJob job_{ModelFixture::Gpt2()};
};

TEST_F(Overflow, TheDynamicScaleFollowsDeepSpeedsSequences) {
  EXPECT_THAT(Scales("", "......"), ElementsAre(256, 256, 256, 512, 512, 1024));
  EXPECT_THAT(Scales(R"(, "hysteresis": 1)", "IJNIJNIJ."),
              ElementsAre(256, 128, 64, 32, 16, 8, 4, 2, 1));
  EXPECT_THAT(Scales(R"(, "hysteresis": 1)", "IN...I."),
              ElementsAre(256, 128, 64, 64, 64, 128, 64));
}

TEST_F(Overflow, HysteresisRefillsOnGrowthOrOnEachCleanStep) {
  EXPECT_THAT(Scales("", "I.I."), ElementsAre(256, 256, 256, 128));
  EXPECT_THAT(Scales("", "I...I."), ElementsAre(256, 256, 256, 256, 512, 512));
  EXPECT_THAT(Scales(R"(, "consecutive_hysteresis": true)", "I.II."),
              ElementsAre(256, 256, 256, 256, 128));
}

TEST_F(Overflow, AStaticScaleStays) {
  EXPECT_THAT(Scales(R"(, "loss_scale": 32)", ".II.."), testing::Each(32));
}

TEST_F(Overflow, AtTheLeastScaleTheJobFailsAndNamesWorkerAndTensor) {
  for (const int stage : {0, 1, 2, 3}) {
    const TrainRun run = Run(R"("fp16": {"enabled": true, "initial_scale_power": 4,
                                         "hysteresis": 2, "min_loss_scale": 1})",
                             "IIIIIIIIII", stage);
    EXPECT_EQ(run.exit_code, 1);
    EXPECT_THAT(run.Column(&StepMetrics::loss_scale), ElementsAre(16, 16, 8, 4, 2, 1));
    EXPECT_THAT(run.err, AllOf(HasSubstr("rank 1"), HasSubstr("transformer.h.1.mlp.c_proj.weight"),
                               HasSubstr("loss was finite")));
  }
}

TEST_F(Overflow, InBf16AllSkipTheStepAndTheScheduleWaits) {
  for (const int stage : {0, 1, 2, 3}) {
    for (const char* faults : {"..I.", "..N."}) {
      const TrainRun run = Run(R"("bf16": {"enabled": true})", faults, stage);
      ASSERT_EQ(run.exit_code, 0) << run.output();
      EXPECT_THAT(run.Column(&StepMetrics::skipped), ElementsAre(false, false, true, false));
      EXPECT_EQ(run.summary->skipped_steps, 1);
      EXPECT_TRUE(std::isfinite(run.metrics[3].loss + run.metrics[3].grad_norm));
      EXPECT_EQ(run.metrics[3].lr, run.metrics[2].lr);
      EXPECT_GT(run.metrics[3].lr, run.metrics[1].lr);
    }
  }
}

TEST_F(Overflow, WithTheCheckOffNothingIsSkipped) {
  const TrainRun run = Run(R"("bf16": {"enabled": true, "check_grad_overflow": false})", "..N");
  EXPECT_THAT(run.Column(&StepMetrics::skipped), ElementsAre(false, false, false)) << run.output();
}

TEST_F(Overflow, AJobThatDropsEveryUpdateSaysSoAndFails) {
  const TrainRun run =
      Run(R"("bf16": {"enabled": true}, "zerod": {"max_consecutive_skips": 5})", "NNNNNNNNNN");
  EXPECT_EQ(run.exit_code, 1);
  EXPECT_THAT(run.Column(&StepMetrics::lr), AllOf(testing::SizeIs(5), testing::Each(1e-4)));
  EXPECT_THAT(run.output(), AllOf(HasSubstr("skipped"), HasSubstr("max_consecutive_skips"),
                                  HasSubstr("transformer.h.1.mlp.c_proj.weight")));
}

TEST(Disks, OneThatIsFullFailsEachSaveButNotTheJob) {
  TinyJob job(ModelFixture::Gpt2());
  const TrainRun run = job.Run(
      "",
      "--steps 4 --checkpoint-every 2 --workers 2 --rank-program " + BuiltProgram("faulty_rank"),
      {{"FILE_LIMIT", "20000"}});
  EXPECT_THAT(run.output(), AllOf(HasSubstr("cannot save"), HasSubstr("step-2"),
                                  HasSubstr("step-4"), HasSubstr("rank 1")));
  EXPECT_EQ(run.summary->recoveries, 0);
  EXPECT_TRUE(std::filesystem::is_empty(job.out() / "checkpoints"));
  EXPECT_TRUE(std::filesystem::exists(job.out() / "model/model.safetensors"));
}

TEST(Disks, WorkersThatSeeAnotherFolderAreNamedBeforeTheFirstStep) {
  namespace fs = std::filesystem;
  const TempDir homes;
  for (const auto& [first, second] : {std::pair("0", "2"), {"1", "3"}}) {
    fs::create_directories(homes / first / "disk");
    fs::create_directory_symlink(first, homes / second);
  }
  TinyJob job(ModelFixture::Gpt2());
  fs::create_directories(job.next_out());
  fs::create_directory_symlink("/proc/self/cwd/disk", job.next_out() / "checkpoints");
  const TrainRun run =
      job.Try("", "--steps 4 --workers 4 --rank-program " + BuiltProgram("faulty_rank"),
              {{"HOMES", homes.path()}});
  EXPECT_EQ(run.exit_code, 2);
  EXPECT_THAT(run.err, testing::ContainsRegex("ranks 1(,| and) 3"));
  EXPECT_THAT(run.metrics, testing::IsEmpty());
  EXPECT_TRUE(fs::is_empty(homes / "0/disk"));
}

TEST(OwnRankProgram, ResumesWithItsStateAndMayNotOverwriteWhatItResumed) {
  TinyJob job(ModelFixture::Gpt2());
  const std::string flags =
      "--steps 6 --checkpoint-every 1 --workers 2 --reproducible --rank-program " +
      BuiltProgram("faulty_rank");
  const TrainRun crashed = job.Run("", flags, {{"CRASH_AT", "4"}});
  EXPECT_EQ(crashed.summary->recoveries, 1);
  EXPECT_EQ(crashed.summary->weights_hash, job.Run("", flags).summary->weights_hash);
  std::set<std::string> kept;
  for (const auto& entry : std::filesystem::directory_iterator(job.out() / "checkpoints")) {
    kept.insert(entry.path().filename());
  }
  EXPECT_THAT(kept, ElementsAre("step-5", "step-6"));

  for (const char* what : {"weights", "exp_avg"}) {
    const TrainRun careless = job.Try("", flags, {{"CRASH_AT", "4"}, {"ZERO_AT_START", what}});
    EXPECT_EQ(careless.exit_code, 2);
    EXPECT_THAT(careless.err, HasSubstr("only if steps() is 0"));
  }
}

TEST(Saving, ACheckpointThatIsCopiedBesideTheNextStepHoldsItsOwnStep) {
  // Many weights and few tokens, so that the next update follows closely on the copy.
  ModelFixture model = ModelFixture::Llama();
  model.config["vocab_size"] = "200000";
  TinyJob job(model, {{{1, 2}, {-100, -100}}, {{1, 2}, {1, 2}}});
  const std::string config = R"("train_batch_size": 2,
      "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "weight_decay": 0.5}})";
  const std::string flags = "--workers 1 --no-shuffle --checkpoint-every 1 --steps ";
  const std::string hash = job.Run(config, flags + "1").summary->weights_hash;
  job.Run(config, flags + "2");
  EXPECT_THAT(RunProcess({BuiltProgram("zerod"), "export", job.out() / "checkpoints/step-1",
                          "--out", job.out() / "exported"})
                  .out,
              HasSubstr(hash));
}

TEST(Loading, NoWorkerHoldsMoreThanItsShareAndATensorOrTwo) {
  // 256 MiB in five files, the largest tensors of 8 MiB.
  ModelFixture model = ModelFixture::Llama();
  model.config["hidden_size"] = "1024";
  model.config["head_dim"] = "256";
  model.config["num_key_value_heads"] = "4";
  model.config["intermediate_size"] = model.config["vocab_size"] = "2048";
  model.config["num_hidden_layers"] = "6";
  model.files = 5;
  ASSERT_EQ(CountParameters(model.Spec()) * 4 >> 20, 256);
  TinyJob job(model);
  // A quarter of the weights and of their gradients, two tensors, and 16 MiB of LibTorch's code.
  for (const char* source : {"", " --from-scratch"}) {
    const TrainRun run = job.Try(R"("optimizer": {"type": "SGD"})",
                                 absl::StrCat("--steps 1 --stage 3 --workers 4 --rank-program ",
                                              BuiltProgram("faulty_rank"), source),
                                 {{"LOAD_LIMIT", absl::StrCat(64 + 64 + 2 * 8 + 16)}});
    EXPECT_EQ(run.exit_code, 0) << run.output();
  }
}

}  // namespace
}  // namespace zerod
