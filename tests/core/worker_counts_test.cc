#include "core/worker_counts.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace zerod {
namespace {

TEST(WorkerCounts, EverySetComesBackFromItsText) {
  static constexpr int kLast = 6;
  for (int bits = 0; bits < 1 << kLast; ++bits) {
    const auto holds = [bits](int count) {
      return (bits >> (std::min(count, kLast) - 1) & 1) != 0;
    };
    const WorkerCounts counts =
        WorkerCounts::Parse(WorkerCounts::Where(kLast, holds).Format()).value();
    for (int least = 1; least <= kLast + 2; ++least) {
      bool all = true;
      for (int greatest = least; greatest <= kLast + 2; ++greatest) {
        all = all && holds(greatest);
        ASSERT_EQ(counts.ContainsAll(least, greatest), all) << counts.Format();
      }
    }
  }
}

TEST(WorkerCounts, ReadsOnlyWhatItWrites) {
  EXPECT_EQ(WorkerCounts::Parse("1,3-6,9-").value().Describe(), "1, 3 to 6, 9 or more");
  for (const char* text :
       {"0", "-1", "2-1", "3,1", "1,2", "1-,3", "1-x", "1-2-3", ",", "9999999999"}) {
    EXPECT_FALSE(WorkerCounts::Parse(text)) << text;
  }
}

}  // namespace
}  // namespace zerod
