// A seed for each way to run a job, and the faults that other seeds have shown to need a test.

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>
#include <set>
#include <string>

#include "tests/soak/run_plan.h"
#include "tests/store/store_server.h"
#include "tests/support/temp_dir.h"

namespace zerod::soak {
namespace {

// Returns how many faults took effect.
int Survive(const Plan& plan, int store_port = 0) {
  const TempDir dir;
  try {
    const Tally tally = RunPlan(plan, Workload(dir / "inputs"), dir / "run", store_port, std::cout);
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

// The first seed that waits for no lease.
Plan QuickPlan(bool on_cluster, int replicate_every) {
  using enum Action;
  const auto is_slow = [](const Fault& fault) {
    return std::set{kFreezeRank, kFreezeWorker,     kFreezeCoordinator,
                    kStickRank,  kKillUntilFailure, kFlapWorker}
        .contains(fault.action);
  };
  for (uint64_t seed = 1;; ++seed) {
    Plan plan = Plan::FromSeed(seed);
    if (plan.on_cluster == on_cluster && plan.replicate_every == replicate_every &&
        !plan.in_store && plan.workers == 2 && std::ranges::none_of(plan.faults, is_slow)) {
      return plan;
    }
  }
}

// On a busy machine a fault may miss, as when a lease has just run out.
TEST(Soak, TrainEndsAsIfUndisturbed) { EXPECT_GE(Survive(QuickPlan(false, 0)), 7); }
TEST(Soak, ASubmittedJobEndsAsIfUndisturbed) { EXPECT_GE(Survive(QuickPlan(true, 1)), 7); }

TEST(Soak, AStuckRankIsReplacedAndAnOutageOfTheStoreFailsOnlyASave) {
  const TempDir dir;
  const StoreServer store(dir.path());
  const Fault outage{.step = 4, .action = Action::kCutOffStore, .variant = 1};
  const Fault stuck{.step = 9, .action = Action::kStickRank, .rank = 1};
  const Plan plan{.on_cluster = true,
                  .in_store = true,
                  .replicate_every = 1,
                  .steps = 12,
                  .faults = {outage, stuck}};
  // In a child, since a run must end with no process below it.
  EXPECT_EXIT(std::_Exit(Survive(plan, store.port())), testing::ExitedWithCode(2), "");
}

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
