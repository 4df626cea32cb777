// Checkpoints, and running the same command again.

#include <csignal>

#include "storage/checkpoint/checkpoint_root.h"
#include "storage/safetensors.h"
#include "tests/client/train_fixture.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using Tags = std::vector<std::string>;

class ResumeTest : public TrainTest {
 protected:
  Tags Checkpoints() const {
    Tags tags;
    for (const auto& entry : fs::directory_iterator(out_ / "checkpoints")) {
      if (entry.path().filename().native().starts_with("step-"))
        tags.push_back(entry.path().filename());
    }
    std::ranges::sort(tags);
    return tags;
  }

  // Leaves a job of 9 steps that failed in step 6, with checkpoints of steps 2 and 4.
  void FailInStepSix(Flags flags = {}) const {
    flags.insert(flags.end(), {"--steps", "9", "--checkpoint-every", "2"});
    ASSERT_TRUE(Ended(Train(flags, {{"FAKE_EVENTS", "0:6:invalid"}}), 2));
  }

  // Keeps the file's size, so only its checksum shows it.
  void FlipLastByte(const std::string& tag) const {
    for (const auto& entry : fs::directory_iterator(out_ / "checkpoints" / tag)) {
      if (entry.path().extension() != ".safetensors") continue;
      std::string bytes = Read(entry.path());
      bytes.back() ^= 1;
      dir_.Write(entry.path(), bytes);
    }
  }
};

TEST_F(ResumeTest, AUsersCopyOfACheckpointIsNeverDeleted) {
  FailInStepSix();
  fs::copy(out_ / "checkpoints/step-2", out_ / "checkpoints/step-2-best",
           fs::copy_options::recursive);
  EXPECT_TRUE(Completed(Train({"--steps", "9", "--checkpoint-every", "2"}), 9));
  EXPECT_EQ(Checkpoints(), (Tags{"step-2-best", "step-8", "step-9"}));
}

TEST_F(ResumeTest, AnOutInsideTheDataIsNotReadAsData) {
  const fs::path data = dir_.Write("runs/notes.txt", std::string(1279, 'a')).parent_path();
  FailInStepSix({"--data", data});
  EXPECT_TRUE(Completed(Train({"--data", data, "--steps", "9"}), 9));
}

TEST_F(ResumeTest, AnExportIntoModelSaysHowToGoOn) {
  FailInStepSix();
  dir_.Write(out_ / "model/config.json", "{}");
  EXPECT_TRUE(Ended(Train({"--steps", "9"}), 2, {"Move that away to resume"}));
}

TEST_F(ResumeTest, DefaultsStayThoseOfTheMachineThatBeganTheJob) {
  FailInStepSix();
  const CheckpointRoot root(out_ / "checkpoints");
  CheckpointHeader header = root.Open("step-4").value().header();
  // The same checkpoint, as a machine with the other default precision would have saved it.
  const bool was_bf16 = header.job.at("fast_bf16") == "true";
  const std::string other = was_bf16 ? "fp32" : "bf16";
  fs::remove_all(out_);
  FailInStepSix({"--precision", other});
  const Checkpoint saved = root.Open("step-4").value();
  header = saved.header();
  header.job["fast_bf16"] = was_bf16 ? "false" : "true";
  header.job["device_memory_bytes"] = "1024";  // Older manifests have this key.
  const CheckpointTensor& tensor = header.tensors.at(0);
  std::vector<char> bytes(tensor.numel() * ElementBytes(tensor.slots.at(kValueSlot)));
  ASSERT_TRUE(saved.Read(tensor.name, kValueSlot, 0, bytes).ok());
  const SaveId id{"step-4", "moved"};
  const ShardPiece piece{tensor.name, kValueSlot, tensor.slots.at(kValueSlot), 0, bytes};
  const std::string record = root.WriteShard(id, 0, {&piece, 1}).value();
  ASSERT_TRUE(root.Publish(id, header, {&record, 1}).ok());
  fs::remove_all(out_ / "state/db");
  EXPECT_TRUE(Completed(Train({"--steps", "9"}), 9, {other}));
}

TEST_F(ResumeTest, SavesComeByStepsAndAtTheEndAndOnlyTheNewestStay) {
  EXPECT_TRUE(Ended(Train({"--steps", "7", "--checkpoint-every", "2", "--keep-checkpoints", "3"}),
                    0, {"Saved step 2 in"}));
  EXPECT_EQ(Checkpoints(), (Tags{"step-4", "step-6", "step-7"}));
}

TEST_F(ResumeTest, SavesComeByTime) {
  EXPECT_TRUE(
      Ended(Train({"--steps", "5", "--checkpoint-seconds", "0.2"}, {{"FAKE_EVENTS", "0:3:nap"}}), 0,
            {"Saved step 3 in"}));
}

TEST_F(ResumeTest, AFailedSaveIsShownAndTheJobGoesOn) {
  const TrainRun run =
      Train({"--steps", "5", "--checkpoint-every", "2"}, {{"FAKE_EVENTS", "0:4:full,1:5:kill@1"}});
  EXPECT_TRUE(
      Completed(run, 5, {"step 4 was not saved: the disk is full", "checkpoint of step 2"}));
}

TEST_F(ResumeTest, ASignalSavesAndStopsAndTheSameCommandGoesOn) {
  std::signal(SIGHUP, SIG_DFL);  // The tests may be running under nohup.
  for (const auto& [signal, to_group] :
       {std::pair{SIGINT, true}, {SIGTERM, false}, {SIGTERM, true}, {SIGHUP, true}}) {
    fs::remove_all(out_);
    fs::remove(dir_ / "release");
    const std::unique_ptr<Process> train = StartHeld();
    to_group ? train->SignalGroup(signal) : train->Signal(signal);
    train->WaitForLine("Stopping after this step");
    if (signal != SIGINT) train->Signal(signal);  // It is in no more hurry for coming twice.
    Release();
    EXPECT_EQ(train->Wait().signal, signal);
    EXPECT_TRUE(train->Group().empty());
    EXPECT_TRUE(Ended(FinishTrain(*train, out_), 128 + signal, {"resumes after step 3"}));
    EXPECT_FALSE(fs::exists(out_ / "state/viewer.token"));
    const TrainRun run = Train({"--steps", "5"});
    ASSERT_TRUE(Completed(run, 5, {"Resuming after step 3"}));
    EXPECT_EQ(run.summary->recoveries, 0);
  }
}

TEST_F(ResumeTest, ASecondCtrlCStopsAtOnce) {
  const std::unique_ptr<Process> train = StartHeld();
  train->SignalGroup(SIGINT);
  train->WaitForLine("Stopping after this step");
  train->SignalGroup(SIGINT);
  EXPECT_EQ(train->Wait().signal, SIGINT);
  EXPECT_TRUE(train->Group().empty());
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 128 + SIGINT,
                    {"stopped after 2 steps", "starts again from step 1"}));
}

TEST_F(ResumeTest, AStopWhoseSaveFailsSaysWhatIsLost) {
  const std::unique_ptr<Process> train = StartHeld({"--checkpoint-every", "2"}, "0:3:full");
  train->Signal(SIGTERM);
  train->WaitForLine("Stopping after this step");
  Release();
  EXPECT_TRUE(Ended(FinishTrain(*train, out_), 128 + SIGTERM,
                    {"step 3 was not saved", "resumes after step 2"}));
}

TEST_F(ResumeTest, TheSpreadOfTheWorkMayDifferButTheBatchAndThreadsStay) {
  const std::string config = dir_.Write("config.json", R"({"train_micro_batch_size_per_gpu": 3})");
  FailInStepSix({"--config", config, "--threads", "2"});
  const TrainRun run =
      Train({"--config", config, "--steps", "9", "--workers", "3", "--threads", "1", "--stage", "3",
             "--recompute", "--set", "zero_optimization.offload_optimizer.device=cpu"});
  ASSERT_TRUE(
      Completed(run, 9, {"Resuming after step 4", "keeps the 2 threads", "3 workers of 2"}));
  EXPECT_EQ(run.Column(&StepMetrics::workers), (std::vector<int>{2, 2, 2, 2, 3, 3, 3, 3, 3}));
  EXPECT_EQ(run.Column(&StepMetrics::tokens), std::vector<int64_t>(9, 6));
}

TEST_F(ResumeTest, AnotherTrainingIsRefusedWithOrWithoutTheStore) {
  FailInStepSix();
  ModelFixture other = ModelFixture::Gpt2();
  other.fill = [](const ParameterSpec&, std::span<float> values) { std::ranges::fill(values, 1); };
  const std::vector<std::pair<Flags, std::string>> cases = {
      {{"--steps", "3"}, "has reached step 4"},
      {{"--batch-size", "4"}, "train_batch_size was 8 and is now 4"},
      {{"--lr", "0.5"}, "optimizer.params.lr was"},
      {{"--seed", "1"}, "zerod.seed was 42 and is now 1"},
      {{"--set", "scheduler.params.total_num_steps=50"}, "total_num_steps was 9 and is now 50"},
      {{"--no-shuffle"}, "--no-shuffle was off"},
      {{"--from-scratch"}, "--from-scratch was off"},
      {{"--data", dir_.Write("other.txt", std::string(1279, 'b'))}, "data differ"},
      {{"--model", other.Write(dir_ / "other")}, "--model was"},
  };
  for (int round = 0; round < 2; ++round) {
    const auto before = Snapshot();
    for (const auto& [flags, named] : cases) EXPECT_TRUE(Ended(Train(flags), 2, {named}));
    EXPECT_EQ(Snapshot(), before);
    fs::remove_all(out_ / "state");
  }
  EXPECT_TRUE(Completed(Train({"--steps", "9"}), 9, {"Resuming after step 4"}));
}

TEST_F(ResumeTest, MoreStepsContinueAFinishedJobAndStretchItsSchedule) {
  ASSERT_TRUE(Ended(Train({"--steps", "3"}), 0));
  const std::string weights = Read("model/weights");
  EXPECT_TRUE(
      Completed(Train({"--steps", "6"}), 6,
                {"Resuming after step 3", "stretched", "total_num_steps was 3 and is now 6"}));
  EXPECT_EQ(Read("model.old/weights"), weights);
  EXPECT_TRUE(Ended(Train({"--steps", "3"}), 2, {"has reached step 6"}));
  fs::remove_all(out_ / "checkpoints");
  EXPECT_TRUE(Ended(Train({"--steps", "7"}), 2, {"no checkpoint to continue from"}));
}

TEST_F(ResumeTest, RowsPassedOverAfterAShortStepAreCounted) {
  std::string rows;
  for (int i = 0; i < 11; ++i) rows += "{\"input_ids\": [1, 2]}\n";
  const std::string data = dir_.Write("rows.jsonl", rows);
  ASSERT_TRUE(Completed(Train({"--data", data, "--epochs", "1"}), 2));
  EXPECT_TRUE(Completed(Train({"--data", data, "--epochs", "2"}), 3, {"passes over 5 rows"}));
}

TEST_F(ResumeTest, MoreSkipsMayBeAllowedOnResuming) {
  FailInStepSix();
  EXPECT_TRUE(Completed(Train({"--steps", "9", "--set", "zerod.max_consecutive_skips=99"}), 9,
                        {"Resuming after step 4"}));
}

TEST_F(ResumeTest, AFinishedJobIsKnownWithoutItsStoreAndALostModelIsWrittenAgain) {
  ASSERT_TRUE(Ended(Train({"--steps", "3"}, {{"FAKE_STEPS", "..t"}}), 0));
  fs::remove_all(out_ / "state");
  const auto before = Snapshot();
  EXPECT_TRUE(Ended(Train({"--steps", "3"}), 0, {"already finished"}));
  EXPECT_EQ(Snapshot(), before);
  fs::remove_all(out_ / "model");
  EXPECT_TRUE(Ended(Train({"--steps", "3"}), 0, {"Resuming after step 3"}));
  EXPECT_TRUE(IsFile(out_ / "model/weights"));
  for (const char* name : {"metrics.jsonl", "summary.json"})
    EXPECT_EQ(Read(name), before.at(out_ / name));
}

TEST_F(ResumeTest, AFolderThatWasPublishedButNeverCommittedIsUsed) {
  const std::unique_ptr<Process> train = StartHeld({"--checkpoint-every", "2"}, "0:2:linger");
  WaitForText("logs/rank-0.log", "published step 2");
  train->SignalGroup(SIGKILL);
  EXPECT_FALSE(absl::StrContains(FinishTrain(*train, out_).out, "Saved"));
  dir_.Write(out_ / "metrics.jsonl", std::string(700, '\0'));  // What a power cut can leave.
  const TrainRun run = Train({"--steps", "5"});
  ASSERT_TRUE(Completed(run, 5, {"Resuming after step 2"}));
  EXPECT_EQ(run.summary->recoveries, 1);
}

TEST_F(ResumeTest, ACheckpointWithNoManifestGivesWayToTheOneBefore) {
  FailInStepSix();
  fs::resize_file(out_ / "checkpoints/step-4/manifest.json", 10);
  EXPECT_TRUE(
      Completed(Train({"--steps", "9"}), 9, {"step-4 is damaged", "Resuming after step 2"}));
}

TEST_F(ResumeTest, DamageThatOnlyARankFindsCostsNoTry) {
  FailInStepSix({"--keep-checkpoints", "5"});
  FlipLastByte("step-4");
  FlipLastByte("step-2");
  const TrainRun run = Train({"--steps", "9"});
  ASSERT_TRUE(
      Completed(run, 9,
                {"checkpoint of step 4 is damaged", "Rolling back to the checkpoint of step 2",
                 "checkpoint of step 2 is damaged", "Rolling back to the start"}));
  EXPECT_EQ(run.summary->recoveries, 0);
}

}  // namespace
}  // namespace zerod
