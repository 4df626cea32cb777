#ifndef ZEROD_TESTS_CORE_SUPPORT_H_
#define ZEROD_TESTS_CORE_SUPPORT_H_

#include <fstream>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/config/flat_json.h"
#include "gtest/gtest.h"
#include "tests/support/paths.h"

namespace zerod {

inline constexpr int64_t kGiB = int64_t{1} << 30;

// An error fails the test with its message.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline testing::AssertionResult Says(std::string_view text,
                                     std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) != std::string_view::npos) continue;
    return testing::AssertionFailure() << "'" << part << "' is not in: " << text;
  }
  return testing::AssertionSuccess();
}

template <typename T>
testing::AssertionResult IsRefused(const absl::StatusOr<T>& result,
                                   std::initializer_list<std::string_view> parts) {
  if (absl::IsInvalidArgument(result.status())) return Says(result.status().message(), parts);
  return testing::AssertionFailure() << "the status is " << result.status();
}

inline std::vector<std::string> ReadSourceLines(const std::string& path) {
  std::ifstream file(SourcePath(path));
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  if (lines.empty()) throw std::runtime_error(path + " is missing or empty");
  return lines;
}

// The cases that make_references.py recorded from DeepSpeed or transformers.
inline std::vector<FlatJson> ReadReferences(const std::string& name) {
  std::vector<FlatJson> cases;
  for (const std::string& line : ReadSourceLines("tests/fixtures/core/" + name + ".jsonl")) {
    cases.push_back(Must(FlattenJson(line)));
  }
  return cases;
}

}  // namespace zerod

#endif  // ZEROD_TESTS_CORE_SUPPORT_H_
