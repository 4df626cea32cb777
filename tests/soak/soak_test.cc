// A seed for each way to run a job, and the faults that other seeds have shown to need a test.

#include <gmock/gmock.h>

#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>
#include <set>
#include <string>

#include "tests/soak/run_plan.h"
#include "tests/support/temp_dir.h"

namespace zerod::soak {
namespace {

// Returns how many faults took effect.
int Survive(const Plan& plan) {
  const TempDir dir;
  try {
    const Tally tally = RunPlan(plan, Workload(dir / "inputs"), dir / "run", std::cout);
    return std::reduce(tally.begin(), tally.end());
  } catch (const std::exception& error) {
    for (const auto& file : std::filesystem::recursive_directory_iterator(dir.path())) {
      if (file.path().extension() != ".log" || file.path().parent_path().filename() == "db") {
        continue;
      }
      std::cout << "\n--- " << file.path() << '\n';
      std::ifstream log(file.path());
      for (std::string line; std::getline(log, line);) std::cout << line << '\n';
    }
    ADD_FAILURE() << error.what();
    return 0;
  }
}

TEST(Soak, AHundredSeedsPlanEveryActionAndEveryMomentForBothWaysToRun) {
  std::set<Action> actions[2];
  std::set<Moment> moments[2];
  for (int seed = 1; seed <= 100; ++seed) {
    const Plan plan = Plan::FromSeed(seed);
    EXPECT_GE(plan.faults.size(), 10);
    for (const Fault& fault : plan.faults) {
      actions[plan.on_cluster].insert(fault.action);
      moments[plan.on_cluster].insert(fault.moment);
    }
  }
  EXPECT_THAT(actions, testing::Each(testing::SizeIs(kActions)));
  EXPECT_THAT(moments, testing::Each(testing::SizeIs(kMoments)));
}

// These seeds freeze nothing, which would take a lease. On a busy machine a fault may miss, as when
// a lease has just run out.
TEST(Soak, TrainEndsAsIfUndisturbed) { EXPECT_GE(Survive(Plan::FromSeed(3)), 8); }
TEST(Soak, ASubmittedJobEndsAsIfUndisturbed) { EXPECT_GE(Survive(Plan::FromSeed(42)), 8); }

TEST(Soak, AJobThatHasNoSaveLeftStillRemovesItsOldCheckpoints) {
  const Fault fault{.step = 6, .action = Action::kKillRank, .moment = Moment::kDeleting};
  EXPECT_EQ(Survive({.workers = 1, .steps = 6, .faults = {fault}}), 1);
}

TEST(Soak, ASubmittedJobWaitsForRoomForItsResult) {
  const Fault fault{.step = 2, .action = Action::kFillAtTheEnd};
  EXPECT_EQ(Survive({.on_cluster = true, .workers = 1, .steps = 2, .faults = {fault}}), 1);
}

TEST(Soak, AKilledWriterOfTheSummaryLeavesNoPartOfIt) {
  const Fault fault{
      .step = 2, .action = Action::kKillEverything, .moment = Moment::kWritingSummary};
  EXPECT_EQ(Survive({.workers = 1, .steps = 2, .faults = {fault}}), 1);
}

}  // namespace
}  // namespace zerod::soak
