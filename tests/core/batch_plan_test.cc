#include "core/batch_plan.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "gtest/gtest.h"

namespace zerod {
namespace {

using Rows = std::vector<int64_t>;

Rows Stream(const BatchPlan& plan, int64_t steps) {
  Rows stream;
  for (int64_t step = 1; step <= steps; ++step) {
    for (int64_t number = 0; number < plan.shape.micro_batches; ++number) {
      for (const int64_t row : plan.Rows(step, number)) stream.push_back(row);
    }
  }
  return stream;
}

TEST(BatchPlan, WithoutShuffleRowsAreInOrderAndWrapRound) {
  const BatchPlan plan{.shape = {2, 3}, .dataset_rows = 7, .shuffle = false};
  EXPECT_EQ(Stream(plan, 2), (Rows{0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4}));
  EXPECT_EQ(plan.Rows(2, 0), (Rows{6, 0}));
}

TEST(BatchPlan, EachEpochHoldsEachRowOnce) {
  for (const int64_t size : {1, 2, 3, 5, 63, 64, 65, 256, 257, 1000, 4097}) {
    const BatchPlan plan{.shape = {size, 1}, .dataset_rows = size, .seed = 7};
    Rows all(size);
    std::iota(all.begin(), all.end(), 0);
    for (int64_t epoch = 1; epoch <= 3; ++epoch) {
      Rows rows = plan.Rows(epoch, 0);
      std::ranges::sort(rows);
      EXPECT_EQ(rows, all) << size;
    }
  }
}

TEST(BatchPlan, TheOrderFollowsTheSeedAndTheEpochButNotTheShape) {
  BatchPlan plan{.shape = {60, 1}, .dataset_rows = 60, .seed = 1};
  const Rows two_epochs = Stream(plan, 2);
  EXPECT_NE(plan.Rows(1, 0), plan.Rows(2, 0));
  plan.shape = {4, 2};
  EXPECT_EQ(Stream(plan, 15), two_epochs);
  plan.seed = 2;
  EXPECT_NE(Stream(plan, 15), two_epochs);
}

TEST(BatchPlan, EveryOrderOfASmallDatasetIsEquallyLikely) {
  constexpr int kOrders = 120;
  constexpr int kEach = 200;
  const BatchPlan plan{.shape = {5, 1}, .dataset_rows = 5};
  std::map<Rows, int> counts;
  for (int epoch = 1; epoch <= kOrders * kEach; ++epoch) ++counts[plan.Rows(epoch, 0)];
  ASSERT_EQ(counts.size(), kOrders);
  double chi_squared = 0;
  for (const auto& [order, count] : counts) {
    chi_squared += static_cast<double>((count - kEach) * (count - kEach)) / kEach;
  }
  EXPECT_LT(chi_squared, 172.4);  // The 99.9th percentile for 119 degrees of freedom.
}

TEST(BatchPlan, TheRowLimitShortensTheLastStep) {
  const BatchPlan plan{.shape = {2, 3}, .dataset_rows = 9, .shuffle = false, .row_limit = 9};
  EXPECT_EQ(plan.Rows(2, 0), (Rows{6, 7}));
  EXPECT_EQ(plan.Rows(2, 1), (Rows{8}));
  EXPECT_EQ(plan.Rows(2, 2), Rows{});
}

TEST(BatchPlan, AHugeDatasetNeedsNoStoredOrder) {
  constexpr int64_t kSize = 3'000'000'000'000;
  const Rows rows = BatchPlan{.shape = {100, 1}, .dataset_rows = kSize}.Rows(1, 0);
  const auto [least, most] = std::ranges::minmax(rows);
  EXPECT_TRUE(least >= 0 && least < kSize / 10) << least;
  EXPECT_TRUE(most < kSize && most > kSize / 10 * 9) << most;
}

// A job that resumes under a later release must go on through the same rows.
TEST(BatchPlan, TheOrderIsThatOfTheFirstRelease) {
  const BatchPlan plan{.shape = {12, 1}, .dataset_rows = 1000, .seed = 42};
  EXPECT_EQ(plan.Rows(1, 0), (Rows{932, 105, 763, 215, 412, 38, 655, 831, 822, 869, 116, 75}));
}

TEST(BatchPlan, EachPartHasItsShareAtAnyPointAndEpochsOfItsOwn) {
  const BatchPlan plan{
      .shape = {7, 3}, .dataset_rows = 47, .seed = 1, .parts = {{10, 5}, {7, 2}, {30, 1}}};
  std::vector<Rows> seen(3);
  double position = 0;
  for (const int64_t row : Stream(plan, 40)) {
    seen[row < 10 ? 0 : row < 17 ? 1 : 2].push_back(row);
    ++position;
    for (size_t i = 0; i < seen.size(); ++i) {
      ASSERT_NEAR(seen[i].size(), position * static_cast<double>(plan.parts[i].weight) / 8, 1);
    }
  }
  for (size_t i = 0; i < seen.size(); ++i) {
    const auto epoch = [&](int number) { return seen[i].begin() + number * plan.parts[i].rows; };
    EXPECT_EQ(std::ssize(std::set(epoch(0), epoch(1))), plan.parts[i].rows);
    EXPECT_TRUE(std::is_permutation(epoch(0), epoch(1), epoch(1)));
    EXPECT_FALSE(std::equal(epoch(0), epoch(1), epoch(1)));
  }
}

}  // namespace
}  // namespace zerod
