#include <gtest/gtest.h>

#include <set>

#include "storage/files.h"
#include "tests/storage/checkpoint/memory_file_system.h"
#include "tests/storage/checkpoint/sample.h"
#include "tests/support/fails_with.h"

namespace zerod {
namespace {

using Change = MemoryFileSystem::Change;

constexpr char kRoot[] = "/run/checkpoints";

struct Scenario {
  std::string name;
  std::string old_tag;  // Of step 1, if there is one. The save under test is "step-2".
  bool can_exchange = true;

  friend void PrintTo(const Scenario& scenario, std::ostream* out) { *out << scenario.name; }
};

class CrashTest : public testing::TestWithParam<Scenario> {
 protected:
  void SetUp() override {
    system_.can_exchange = GetParam().can_exchange;
    ASSERT_EQ(CreateDirectories("/model/templates", system_), absl::OkStatus());
    for (const std::string& name : files_.names) {
      ASSERT_EQ(WriteNewFile(files_.dir / name, name, system_), absl::OkStatus());
    }
    if (old_step_ > 0) {
      ASSERT_EQ(Sample(1).Save(root_, GetParam().old_tag, 2, files_), absl::OkStatus());
    }
  }

  // The step that a job resumes from: 0 for none, and -1 if any listed checkpoint is not whole.
  static int64_t ResumedStep(MemoryFileSystem& system) {
    const std::vector<CheckpointRoot::Entry> entries = CheckpointRoot(kRoot, system).List().value();
    for (const auto& [tag, checkpoint] : entries) {
      if (!checkpoint.ok() || !Sample(checkpoint->header().step_state.step).IsIn(checkpoint).ok())
        return -1;
    }
    return entries.empty() ? 0 : entries[0].checkpoint->header().step_state.step;
  }

  // Seed 0 drops all that was not synced. 1 keeps it, as after a kill. The others keep some.
  static MemoryFileSystem CutPower(const MemoryFileSystem& system, int seed) {
    std::mt19937 random(seed);
    return system.AfterPowerCut([&] { return seed < 2 ? seed == 1 : random() % 2 == 0; });
  }

  // Cuts the power before each change of a save and its retention, and at the end. Returns the
  // steps that resumes find: first while Publish() has not returned, and then after it.
  std::pair<std::set<int64_t>, std::set<int64_t>> StepsAfterEveryCut(
      const std::function<void(MemoryFileSystem&)>& go_on) {
    std::set<int64_t> steps;
    system_.before = [&](Change) {
      for (int seed = 0; seed < 8; ++seed) {
        MemoryFileSystem restarted = CutPower(system_, seed);
        steps.insert(ResumedStep(restarted));
        if (seed < 3) go_on(restarted);
      }
      return 0;
    };
    EXPECT_EQ(Sample(2).Save(root_, "step-2", 3, files_), absl::OkStatus());
    const std::set<int64_t> during = std::exchange(steps, {});
    system_.before(Change::kWrite);
    EXPECT_EQ(root_.Retain("step-", 1).status(), absl::OkStatus());
    system_.before(Change::kWrite);
    return {during, steps};
  }

  MemoryFileSystem system_;
  const CheckpointRoot root_{kRoot, system_};
  const ModelFiles files_{"/model", {"tokenizer.json", "templates/tools.jinja"}};
  const int64_t old_step_ = GetParam().old_tag.empty() ? 0 : 1;
};

TEST_P(CrashTest, APowerCutLeavesTheOldCheckpointOrTheNewOneWhole) {
  const auto [during, after] = StepsAfterEveryCut([](MemoryFileSystem&) {});
  EXPECT_EQ(during, (std::set<int64_t>{old_step_, 2}));
  EXPECT_EQ(after, std::set<int64_t>{2});
  EXPECT_EQ(system_.List(kRoot).value(), std::vector<std::string>{"step-2"});
}

TEST_P(CrashTest, ASweepAfterAPowerCutRemovesAllElseAndSurvivesASecondCut) {
  StepsAfterEveryCut([](MemoryFileSystem& system) {
    const int64_t step = ResumedStep(system);
    system.before = [&](Change) {
      MemoryFileSystem again = CutPower(system, 0);
      EXPECT_EQ(ResumedStep(again), step);
      return 0;
    };
    EXPECT_EQ(CheckpointRoot(kRoot, system).Sweep(), absl::OkStatus());
    EXPECT_EQ(ResumedStep(system), step);
    for (const auto& [path, bytes] : system.Tree())
      EXPECT_FALSE(absl::StrContains(path.string(), '~')) << path;
  });
}

TEST_P(CrashTest, TheSameSaveWorksAgainAfterAPowerCutWithNoSweep) {
  StepsAfterEveryCut([](MemoryFileSystem& system) {
    const CheckpointRoot root(kRoot, system);
    EXPECT_EQ(Sample(3).Save(root, "step-2", 1), absl::OkStatus());
    EXPECT_EQ(ResumedStep(system), 3);
    EXPECT_EQ(Sample(2).Save(root, "step-2", 1), absl::OkStatus());
    EXPECT_EQ(root.Retain("step-", 1).status(), absl::OkStatus());
    EXPECT_EQ(Tags(root), "step-2");
    EXPECT_EQ(system.Tree(root.dir() / "step-2").size(), 2);
  });
}

TEST_P(CrashTest, TheseCutsNoticeMissingSyncsOfFiles) {
  system_.ignores = [](Change change) { return change == Change::kSync; };
  EXPECT_TRUE(StepsAfterEveryCut([](MemoryFileSystem&) {}).second.contains(-1));
}

TEST_P(CrashTest, TheseCutsNoticeMissingSyncsOfFolders) {
  system_.ignores = [](Change change) { return change == Change::kSyncDirectory; };
  EXPECT_TRUE(StepsAfterEveryCut([](MemoryFileSystem&) {}).second.contains(old_step_));
}

TEST_P(CrashTest, ADiskThatFillsAtAnyWriteFailsTheSaveAndLeavesNothing) {
  ASSERT_EQ(CreateDirectories(kRoot, system_), absl::OkStatus());
  const auto before = system_.Tree();
  int room = 0;
  for (;; ++room) {
    MemoryFileSystem attempt = CutPower(system_, 1);
    attempt.before = [left = room](Change change) mutable {
      const bool takes_room = change != Change::kRemove && change != Change::kSyncDirectory;
      return takes_room && --left < 0 ? ENOSPC : 0;
    };
    const absl::Status saved = Sample(2).Save(CheckpointRoot(kRoot, attempt), "step-2", 3, files_);
    if (saved.ok()) break;
    EXPECT_TRUE(FailsWith(saved, "step-2 was not saved", absl::StatusCode::kResourceExhausted));
    EXPECT_TRUE(FailsWith(saved, "No space left", absl::StatusCode::kResourceExhausted));
    EXPECT_EQ(ResumedStep(attempt), old_step_);
    // Where the disk fills between two renames, the old checkpoint waits under its other name.
    attempt.before = [](Change) { return 0; };
    if (!attempt.can_exchange) CheckpointRoot(kRoot, attempt).Sweep().IgnoreError();
    EXPECT_TRUE(attempt.Tree() == before) << room;
  }
  EXPECT_GT(room, 30);
}

TEST_P(CrashTest, AfterAnyOneCallFailsTheResultSaysWhichCheckpointIsInForce) {
  for (int failing = 0, left = -1; left < 0; ++failing) {
    MemoryFileSystem attempt = CutPower(system_, 1);
    left = failing;
    attempt.before = [&](Change) { return left-- == 0 ? EIO : 0; };
    const bool saved = Sample(2).Save(CheckpointRoot(kRoot, attempt), "step-2", 3).ok();
    for (int seed = 0; seed < 8; ++seed) {
      MemoryFileSystem restarted = CutPower(attempt, seed);
      EXPECT_EQ(ResumedStep(restarted), saved ? 2 : old_step_) << failing;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Checkpoint, CrashTest,
                         testing::Values(Scenario{"First"}, Scenario{"NewTag", "step-1"},
                                         Scenario{"SameTag", "step-2"},
                                         Scenario{"SameTagWithoutExchange", "step-2", false}));

}  // namespace
}  // namespace zerod
