// Runs `zerod train` and reads what it wrote. Failures to do either throw.
//
//   const TrainRun run = RunTrain(dir / "out", {"--model", model, "--data", data, "--steps", "3"});
//   ASSERT_EQ(run.exit_code, 0) << run.output();

#ifndef ZEROD_TESTS_SUPPORT_TRAIN_RUN_H_
#define ZEROD_TESTS_SUPPORT_TRAIN_RUN_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/process.h"

namespace zerod {

// A null in the files reads as NaN.
struct StepMetrics {
  int64_t step = 0;
  double loss = 0;
  double lr = 0;
  double grad_norm = 0;
  double loss_scale = 0;
  bool skipped = false;
  int64_t tokens = 0;
  double seconds = 0;
  int workers = 0;
};

struct TrainSummary {
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  int64_t recoveries = 0;
  int64_t repeated_steps = 0;
  double final_loss = 0;
  std::string weights_hash;
  std::vector<int64_t> peak_rss_bytes;
};

struct TrainRun : ProcessResult {
  std::vector<StepMetrics> metrics;
  std::optional<TrainSummary> summary;

  // One field of every step: run.Column(&StepMetrics::loss).
  template <typename T>
  std::vector<T> Column(T StepMetrics::* field) const {
    std::vector<T> values;
    values.reserve(metrics.size());
    for (const StepMetrics& step : metrics) values.push_back(step.*field);
    return values;
  }
};

// `flags` are all but --out. It also throws if `train` leaves a process behind.
TrainRun RunTrain(const std::filesystem::path& out, const std::vector<std::string>& flags,
                  Environment environment = {});

// The two halves of RunTrain(), for a test that acts on the job while it runs.
std::vector<std::string> TrainCommandLine(const std::filesystem::path& out,
                                          const std::vector<std::string>& flags);
TrainRun FinishTrain(Process& train, const std::filesystem::path& out);

}  // namespace zerod

#endif  // ZEROD_TESTS_SUPPORT_TRAIN_RUN_H_
