#include "tests/support/train_run.h"

#include <cmath>
#include <csignal>
#include <fstream>
#include <stdexcept>
#include <utility>

#include "absl/time/clock.h"
#include "nlohmann/json.hpp"
#include "tests/support/paths.h"

namespace zerod {
namespace {

using Json = nlohmann::json;

double Number(const Json& value) { return value.is_null() ? std::nan("") : value.get<double>(); }

std::vector<StepMetrics> ReadMetrics(const std::filesystem::path& file) {
  std::vector<StepMetrics> metrics;
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    const Json step = Json::parse(line);
    metrics.push_back({.step = step.at("step"),
                       .loss = Number(step.at("loss")),
                       .lr = Number(step.at("lr")),
                       .grad_norm = Number(step.at("grad_norm")),
                       .loss_scale = Number(step.at("loss_scale")),
                       .skipped = step.at("skipped"),
                       .tokens = step.at("tokens"),
                       .seconds = Number(step.at("seconds")),
                       .workers = step.at("workers")});
  }
  return metrics;
}

std::optional<TrainSummary> ReadSummary(const std::filesystem::path& file) {
  std::ifstream stream(file);
  if (!stream) return std::nullopt;
  const Json summary = Json::parse(stream);
  return TrainSummary{.steps = summary.at("steps"),
                      .skipped_steps = summary.at("skipped_steps"),
                      .recoveries = summary.at("recoveries"),
                      .repeated_steps = summary.value("repeated_steps", int64_t{0}),
                      .final_loss = Number(summary.at("final_loss")),
                      .weights_hash = summary.at("weights_hash"),
                      .peak_rss_bytes = summary.at("peak_rss_bytes")};
}

}  // namespace

std::vector<std::string> TrainCommandLine(const std::filesystem::path& out,
                                          const std::vector<std::string>& flags) {
  std::vector<std::string> argv = {BuiltProgram("zerod"), "train", "--out", out};
  argv.insert(argv.end(), flags.begin(), flags.end());
  return argv;
}

TrainRun FinishTrain(Process& train, const std::filesystem::path& out) {
  ProcessResult result = train.Wait();
  // The kernel ends the children of a killed process, but not in the same instant.
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  for (auto left = train.Group(); !left.empty(); left = train.Group()) {
    if (absl::Now() > deadline) {
      train.SignalGroup(SIGKILL);
      throw std::runtime_error("train left a process behind: " + left.begin()->second);
    }
    absl::SleepFor(absl::Milliseconds(5));
  }
  return {std::move(result), ReadMetrics(out / "metrics.jsonl"), ReadSummary(out / "summary.json")};
}

TrainRun RunTrain(const std::filesystem::path& out, const std::vector<std::string>& flags,
                  Environment environment) {
  Process train(TrainCommandLine(out, flags), std::move(environment));
  return FinishTrain(train, out);
}

}  // namespace zerod
