#include <gmock/gmock.h>

#include <array>
#include <cerrno>
#include <cmath>
#include <filesystem>
#include <set>
#include <string>

#include "absl/strings/escaping.h"
#include "job/output/event_log.h"
#include "tests/storage/checkpoint/memory_file_system.h"
#include "tests/support/temp_dir.h"

namespace zerod {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr absl::Time kNow = absl::FromUnixMillis(1'700'000'000'500);
constexpr std::array<EventFile::Scalar, 2> kScalars = {{{"a/b", 0.1}, {"c", HUGE_VAL}}};

// What TensorBoard 2.20's own writer gives for a version, a start at 9, and kScalars at 300.
constexpr char kHead[] =
    "1800000000000000a37f4b220900002040fc54d9411a0d627261696e2e4576656e743a322b353110"
    "0f000000000000006d532b090900002040fc54d94110093a0208019b95f972";
constexpr char kPoint[] =
    "2400000000000000422b804d0900002040fc54d94110ac022a160a0a0a03612f6215cdcccc3d0a080a0163150000"
    "807f20f3b26b";

// The event files in `dir`, in the order in which they are read.
std::vector<std::string> Contents(const std::filesystem::path& dir) {
  std::set<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::directory_iterator(dir)) {
    if (entry.is_regular_file()) paths.insert(entry.path());
  }
  std::vector<std::string> contents;
  contents.reserve(paths.size());
  for (const std::filesystem::path& path : paths) contents.push_back(ReadFile(path).value());
  return contents;
}

// The end of the event that voids all from `x` on, for an `x` from 1 to 127.
std::string StartAt(char x) { return std::string{'\x10', x} + "\x3a\x02\x08\x01"; }

TEST(EventFileTest, HasTheBytesThatTensorBoardWrites) {
  const TempDir dir;
  EventFile file = EventFile::Create(dir / "a/b", 9, kNow).value();
  ASSERT_TRUE(file.Add(300, kScalars, kNow).ok());
  EXPECT_EQ(file.path().filename(), "events.out.tfevents.1700000000.zerod");
  EXPECT_EQ(absl::BytesToHexString(ReadFile(file.path()).value()), std::string(kHead) + kPoint);
}

TEST(EventFileTest, SortsAfterEarlierFilesWhateverTheClockSays) {
  const TempDir dir;
  std::filesystem::path last;
  for (const absl::Time now : {kNow, kNow, kNow - absl::Hours(1), absl::UnixEpoch()}) {
    const std::filesystem::path path = EventFile::Create(dir.path(), 1, now).value().path();
    EXPECT_GT(path, last);
    last = path;
  }
}

TEST(EventFileTest, ADiskThatWasFullLeavesNoGap) {
  MemoryFileSystem system;
  bool full = true;
  system.before = [&](MemoryFileSystem::Change change) {
    return full && change == MemoryFileSystem::Change::kWrite ? ENOSPC : 0;
  };
  EventFile file = EventFile::Create("/events", 9, kNow, system).value();
  EXPECT_TRUE(absl::IsResourceExhausted(file.Add(300, kScalars, kNow)));
  system.Bytes(file.path()) = "\x18";  // As much as fitted.
  full = false;
  ASSERT_TRUE(file.Add(300, kScalars, kNow).ok());
  EXPECT_EQ(absl::BytesToHexString(system.Bytes(file.path())),
            std::string(kHead) + kPoint + kPoint);
}

TEST(EventLogTest, AJobsNameMakesOneFolder) {
  EXPECT_EQ(TensorBoardDir({}, "/out"), "/out/tensorboard/DeepSpeedJobName");
  EXPECT_EQ(TensorBoardDir({true, "logs/tb/", "run 1"}, "/out"), "/out/logs/tb/run 1");
  EXPECT_EQ(TensorBoardDir({true, "/tb", "/a/../b"}, "/out"), "/tb/%2Fa%2F..%2Fb");
  EXPECT_EQ(TensorBoardDir({true, "/tb", ".."}, "/out"), "/tb/%2E%2E");
  EXPECT_EQ(TensorBoardDir({true, "/tb", {"..\0a", 4}}, "/out"), "/tb/..%00a");
}

TEST(EventLogTest, AGenerationVoidsOnlyWhatItWillWriteAgain) {
  const TempDir dir;
  const TrainConfig config{.batch = {.rows = 2, .micro_batches = 3}};
  EventLog repeats(config, dir.path(), 4, kNow);
  ASSERT_TRUE(repeats.Open(kNow).ok());
  ASSERT_TRUE(repeats.AddEvaluation(4, 1, kNow).ok());
  EventLog goes_on(config, dir.path(), 5, kNow);
  ASSERT_TRUE(goes_on.AddStep({.next = {.step = 6}}, kNow).ok());
  ASSERT_TRUE(goes_on.AddEvaluation(8, 1, kNow).ok());

  EXPECT_THAT(Contents(repeats.dir()),
              testing::ElementsAre(HasSubstr(StartAt(25)), HasSubstr(StartAt(31))));
  EXPECT_THAT(Contents(repeats.dir() / "eval"),
              testing::ElementsAre(HasSubstr(StartAt(24)), HasSubstr(StartAt(31))));
}

TEST(EventLogTest, AStepHasOnlyTheValuesThatItHad) {
  const auto written = [](Precision precision, StepDecision::Action action) {
    const TempDir dir;
    EventLog log({.precision = precision}, dir.path(), 0, kNow);
    const StepDecision decision{.action = action, .loss = 2, .loss_scale = 8, .tokens = 64};
    EXPECT_TRUE(log.AddStep(decision, kNow + absl::Seconds(2)).ok());
    return Contents(log.dir()).at(0);
  };
  const auto scalar = [](const std::string& name, float value) {
    return HasSubstr("Train/Samples/" + name + '\x15' + std::string(AsBytes(std::span(&value, 1))));
  };
  EXPECT_THAT(written(Precision::kFp16, StepDecision::Action::kApply),
              testing::AllOf(scalar("train_loss", 2), scalar("loss_scale", 8),
                             scalar("tokens_per_second", 32)));
  EXPECT_THAT(written(Precision::kFp32, StepDecision::Action::kSkipNoTargets),
              testing::AllOf(scalar("lr", 0), Not(HasSubstr("loss"))));
}

}  // namespace
}  // namespace zerod
