// The programs, on what release 0.1 left of a run. The fixture's out/ is from
//
//   zerod train --model model --from-scratch --data rows.jsonl --config config.json --workers 2
//       --reproducible --steps 3 --out out
//
// and six_steps.jsonl has the metrics of the same command with --steps 6. Never make them anew.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "nlohmann/json.hpp"
#include "storage/files.h"
#include "tests/support/paths.h"
#include "tests/support/process.h"
#include "tests/support/temp_dir.h"
#include "tests/support/train_run.h"

namespace zerod {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using testing::HasSubstr;

const std::string kFixture = SourcePath("tests/fixtures/run_0.1");

class StoredRun : public testing::Test {
 protected:
  StoredRun() { fs::copy(kFixture, dir_.path(), fs::copy_options::recursive); }

  TrainRun Resume() const {
    return RunTrain(out_, {"--model", dir_ / "model", "--from-scratch", "--data",
                           dir_ / "rows.jsonl", "--config", dir_ / "config.json", "--device", "cpu",
                           "--workers", "1", "--reproducible", "--steps", "6"});
  }

  // Not to the bit: another build or processor may round otherwise.
  void ExpectResumesAsThatReleaseWould() const {
    const TrainRun run = Resume();
    ASSERT_EQ(run.exit_code, 0) << run.output();
    // The stored steps had two workers, so this shows that they were not taken again.
    ASSERT_THAT(run.Column(&StepMetrics::workers), testing::ElementsAre(2, 2, 2, 1, 1, 1));
    std::ifstream expected(dir_ / "six_steps.jsonl");
    for (const StepMetrics& step : run.metrics) {
      Json then;
      expected >> then;
      EXPECT_NEAR(step.loss, then.at("loss").get<double>(), 1e-4) << "step " << step.step;
    }
  }

  ProcessResult Export() const {
    return RunProcess({BuiltProgram("zerod"), "export", out_, "--out", dir_ / "exported"});
  }

  std::vector<std::string> Serve() const {
    return {BuiltProgram("zerod"), "serve", "--state", out_ / "state/db", "--http", "off"};
  }

  void Edit(const fs::path& file, const std::string& from, const std::string& to) const {
    std::string text = ReadFile(out_ / file).value();
    ASSERT_EQ(absl::StrReplaceAll({{from, to}}, &text), 1);
    dir_.Write(out_ / file, text);
  }

  std::map<fs::path, std::string> Snapshot() const {
    std::map<fs::path, std::string> files;
    for (const auto& entry : fs::recursive_directory_iterator(dir_.path())) {
      files[entry] = entry.is_regular_file() ? ReadFile(entry).value() : "a folder";
    }
    return files;
  }

  const TempDir dir_;
  const fs::path out_ = dir_ / "out";
  const Environment token_ = {{"ZEROD_TOKEN", "of-this-test"}};
};

TEST_F(StoredRun, TrainResumesIt) { ExpectResumesAsThatReleaseWould(); }

TEST_F(StoredRun, ItsCheckpointIsEnoughToResume) {
  fs::remove_all(out_ / "state");
  ExpectResumesAsThatReleaseWould();
}

TEST_F(StoredRun, ExportGivesTheWeightsThatItHad) {
  const Json summary = Json::parse(ReadFile(out_ / "summary.json").value());
  const ProcessResult exported = Export();
  EXPECT_EQ(exported.exit_code, 0) << exported.output();
  EXPECT_THAT(exported.out, HasSubstr(summary.at("weights_hash").get<std::string>()));
}

TEST_F(StoredRun, ACoordinatorServesItsDatabase) {
  Process server(Serve(), token_);
  const std::string address = server.WaitForLine("127.0.0.1:");
  const ProcessResult report = RunProcess(
      {BuiltProgram("zerod"), "status", "1", "--json", "--coordinator", address}, token_);
  ASSERT_EQ(report.exit_code, 0) << report.output();
  const Json status = Json::parse(report.out);
  EXPECT_EQ(status.at("state"), "succeeded");
  EXPECT_EQ(status.at("step"), 3);
  EXPECT_EQ(status.at("loss"), 2.7579761232648576);
}

TEST_F(StoredRun, ANewerCheckpointIsRefusedByNameAndNoByteChanges) {
  Edit("checkpoints/step-3/manifest.json", R"("format_version": 1)", R"("format_version": 999)");
  const auto before = Snapshot();
  for (const ProcessResult& run : std::vector<ProcessResult>{Resume(), Export()}) {
    EXPECT_EQ(run.exit_code, 2);
    EXPECT_THAT(run.err, HasSubstr("step-3 is a checkpoint of format 999"));
  }
  EXPECT_TRUE(Snapshot() == before);
}

TEST_F(StoredRun, ANewerDatabaseIsRefusedByNameAndNoByteChanges) {
  Edit("state/db/FORMAT", "store 2", "store 999");
  const auto before = Snapshot();
  for (const ProcessResult& run :
       std::vector<ProcessResult>{Resume(), RunProcess(Serve(), token_)}) {
    EXPECT_NE(run.exit_code, 0);
    EXPECT_THAT(run.err, HasSubstr("state/db has format 999"));
  }
  EXPECT_TRUE(Snapshot() == before);
}

}  // namespace
}  // namespace zerod
