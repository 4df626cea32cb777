#include "tests/fuzz/targets.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace zerod::fuzz {
namespace {

// A seed that is refused would leave what lies behind the refusal unfuzzed.
TEST(FuzzTargets, EverySeedIsAcceptedAndItsHalfBreaksNoPromise) {
  for (const Target* target : Targets()) {
    const std::vector<std::string> seeds = target->seeds();
    EXPECT_FALSE(seeds.empty()) << target->name;
    for (const std::string& seed : seeds) {
      EXPECT_EQ(target->run(seed), absl::OkStatus()) << target->name << ": " << seed;
      target->run(seed.substr(0, seed.size() / 2)).IgnoreError();
    }
  }
}

}  // namespace
}  // namespace zerod::fuzz
