// Which checks run in which processes. This part never calls a driver, since that may hang.

#ifndef ZEROD_WORKER_SELFTEST_SELFTEST_H_
#define ZEROD_WORKER_SELFTEST_SELFTEST_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace zerod::selftest {

struct Options {
  std::string device = "auto";  // Or cpu, or cuda.
  std::string only;             // kernels, collectives or training. Empty: all.
  absl::Duration timeout = absl::Seconds(60);
  bool json = false;
};

// Prints the report, and returns whether nothing failed. It is an error to ask for a GPU where
// there is none.
absl::StatusOr<bool> RunSelftest(const Options& options);

}  // namespace zerod::selftest

#endif  // ZEROD_WORKER_SELFTEST_SELFTEST_H_
