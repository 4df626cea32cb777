#ifndef ZEROD_TESTS_SUPPORT_FAILS_WITH_H_
#define ZEROD_TESTS_SUPPORT_FAILS_WITH_H_

#include <gtest/gtest.h>

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/match.h"

namespace zerod {

// EXPECT_TRUE(FailsWith(status, "part of the message"))
inline testing::AssertionResult FailsWith(
    const absl::Status& status, std::string_view part,
    absl::StatusCode code = absl::StatusCode::kInvalidArgument) {
  if (status.code() == code && absl::StrContains(status.message(), part)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "wanted " << code << " with '" << part << "', but got " << status;
}

}  // namespace zerod

#endif  // ZEROD_TESTS_SUPPORT_FAILS_WITH_H_
