// The job that a soak trains, and what its --out must hold in the end. Failures throw.

#ifndef ZEROD_TESTS_SOAK_WORKLOAD_H_
#define ZEROD_TESTS_SOAK_WORKLOAD_H_

#include <filesystem>

#include "tests/soak/plan.h"
#include "tests/soak/testbed.h"

namespace zerod::soak {

class Workload {
 public:
  // Writes a tiny model with dropout, and its data, into `dir`.
  explicit Workload(std::filesystem::path dir);

  const std::filesystem::path& dir() const { return dir_; }
  std::filesystem::path model() const { return dir_ / "model"; }
  // `copy` is model(), or a copy of it.
  Words Flags(const Plan& plan, const std::filesystem::path& copy) const;

  // The --out of the same job with no fault and no hook, on one zerod-rank. The first call runs it.
  std::filesystem::path Undisturbed(const Plan& plan) const;
  // The same weights, summary and metrics as that, and no other files but logs and checkpoints.
  void RequireUndisturbedResult(const Plan& plan, const std::filesystem::path& out) const;

 private:
  const std::filesystem::path dir_;
};

}  // namespace zerod::soak

#endif  // ZEROD_TESTS_SOAK_WORKLOAD_H_
