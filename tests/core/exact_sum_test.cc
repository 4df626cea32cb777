#include "core/exact_sum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

namespace zerod {
namespace {

ExactSum Sum(const std::vector<double>& terms) {
  ExactSum sum;
  for (const double term : terms) sum.Add(term);
  return sum;
}

TEST(ExactSum, KeepsTermsThatADoubleWouldLose) {
  EXPECT_EQ(Sum({0x1p53, 1, 1}).Value(), 0x1p53 + 2);
}

TEST(ExactSum, RoundsToNearestAndTiesToEven) {
  EXPECT_EQ(Sum({0x1p53, 1}).Value(), 0x1p53);
  EXPECT_EQ(Sum({0x1p53, 1, 0x1p-900}).Value(), 0x1p53 + 2);
}

TEST(ExactSum, HoldsTheWholeRangeOfDoubles) {
  using Limits = std::numeric_limits<double>;
  for (const double term : {0.0, Limits::denorm_min(), Limits::min(), 0.1, Limits::max()}) {
    EXPECT_EQ(Sum({term}).Value(), term);
  }
}

TEST(ExactSum, DependsOnNeitherOrderNorGrouping) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<double> terms(1000);
  for (double& term : terms) term = std::ldexp(random(), static_cast<int>(random() % 400) - 200);
  const ExactSum expected = Sum(terms);
  for (int trial = 0; trial < 20; ++trial) {
    std::ranges::shuffle(terms, random);
    const auto cut = terms.begin() + static_cast<int>(random() % terms.size());
    ExactSum sum = Sum({terms.begin(), cut});
    sum.Add(*ExactSum::Parse(Sum({cut, terms.end()}).Serialize()));
    EXPECT_EQ(sum, expected);
  }
}

TEST(ExactSum, StaysNonFiniteThroughMergingAndBytes) {
  ExactSum sum = Sum({1});
  sum.Add(*ExactSum::Parse(Sum({INFINITY, 1}).Serialize()));
  EXPECT_FALSE(sum.finite());
  EXPECT_TRUE(std::isnan(sum.Value()));
}

TEST(ExactSum, RefusesBytesThatItDidNotWrite) {
  EXPECT_FALSE(ExactSum::Parse("short").ok());
  EXPECT_FALSE(ExactSum::Parse(std::string(ExactSum().Serialize().size(), '\xff')).ok());
}

}  // namespace
}  // namespace zerod
