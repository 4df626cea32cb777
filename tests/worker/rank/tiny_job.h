#ifndef ZEROD_TESTS_WORKER_RANK_TINY_JOB_H_
#define ZEROD_TESTS_WORKER_RANK_TINY_JOB_H_

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tests/support/model_fixture.h"
#include "tests/support/temp_dir.h"
#include "tests/support/train_run.h"

namespace zerod {

struct Row {
  std::vector<int64_t> ids;
  std::vector<int64_t> labels;
};

// Rows that differ in length and in their number of targets, with a pattern to learn.
inline std::vector<Row> UnevenRows(int count) {
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed): a test repeats.
  std::vector<Row> rows(count);
  for (Row& row : rows) {
    const size_t length = 3 + random() % 20;
    const size_t prompt = random() % length;
    for (int64_t token = random() % 50; row.ids.size() < length; token += 1 + random() % 2) {
      row.labels.push_back(row.ids.size() < prompt ? -100 : token);
      row.ids.push_back(token);
    }
  }
  return rows;
}

// A model and its data on disk, for many runs of `zerod train`.
class TinyJob {
 public:
  explicit TinyJob(const ModelFixture& model, const std::vector<Row>& rows = UnevenRows(40)) {
    model.Write(model_dir());
    WriteRows("data.jsonl", rows);
  }

  std::string WriteRows(const std::string& name, const std::vector<Row>& rows) {
    std::string lines;
    for (const Row& row : rows) {
      absl::StrAppend(&lines, R"({"input_ids": [)", absl::StrJoin(row.ids, ","),
                      R"(], "labels": [)", absl::StrJoin(row.labels, ","), "]}\n");
    }
    return dir_.Write(name, lines);
  }

  std::filesystem::path model_dir() const { return dir_ / "model"; }
  // Of the last run, and of the next.
  std::filesystem::path out() const { return dir_ / absl::StrCat("run", runs_); }
  std::filesystem::path next_out() const { return dir_ / absl::StrCat("run", runs_ + 1); }
  // Gives the next run the folder of the last.
  void ReuseOut() { --runs_; }

  // `config` is the keys of a JSON object, and `flags` are split at spaces.
  TrainRun Try(const std::string& config, const std::string& flags,
               const Environment& environment = {}) {
    std::vector<std::string> all = absl::StrSplit(flags, ' ', absl::SkipEmpty());
    all.insert(all.begin(), {"--model", model_dir(), "--data", dir_ / "data.jsonl", "--threads",
                             "1", "--config", dir_.Write("config.json", "{" + config + "}"),
                             "--set", "zero_optimization.stage3_param_persistence_threshold=100"});
    ++runs_;
    return RunTrain(out(), all, environment);
  }

  // Throws unless the job succeeds.
  TrainRun Run(const std::string& config, const std::string& flags,
               const Environment& environment = {}) {
    TrainRun run = Try(config, flags, environment);
    if (run.exit_code != 0) throw std::runtime_error(flags + "\n" + run.output());
    return run;
  }

 private:
  TempDir dir_;
  int runs_ = 0;
};

}  // namespace zerod

#endif  // ZEROD_TESTS_WORKER_RANK_TINY_JOB_H_
