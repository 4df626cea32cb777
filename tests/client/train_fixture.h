#ifndef ZEROD_TESTS_CLIENT_TRAIN_FIXTURE_H_
#define ZEROD_TESTS_CLIENT_TRAIN_FIXTURE_H_

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "storage/files.h"
#include "tests/support/model_fixture.h"
#include "tests/support/paths.h"
#include "tests/support/temp_dir.h"
#include "tests/support/train_run.h"

namespace zerod {

// EXPECT_TRUE(Ended(run, 2, {"part of its output", ...}))
inline testing::AssertionResult Ended(const ProcessResult& run, int exit_code,
                                      const std::vector<std::string>& parts = {}) {
  if (run.exit_code != exit_code) {
    return testing::AssertionFailure() << "exit status " << run.exit_code << ":\n" << run.output();
  }
  for (const std::string& part : parts) {
    if (absl::StrContains(run.output(), part)) continue;
    return testing::AssertionFailure() << "no '" << part << "' in:\n" << run.output();
  }
  return testing::AssertionSuccess();
}

// Whether a job of the fake rank has succeeded, with each of its steps once in the metrics.
inline testing::AssertionResult Completed(const TrainRun& run, int64_t steps,
                                          const std::vector<std::string>& parts = {}) {
  if (testing::AssertionResult ended = Ended(run, 0, parts); !ended) return ended;
  std::vector<int64_t> each(steps);
  std::iota(each.begin(), each.end(), 1);
  if (run.summary && run.Column(&StepMetrics::step) == each) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "the metrics have the steps " << testing::PrintToString(run.Column(&StepMetrics::step));
}

// `zerod train` with real processes throughout, and fake_rank.cc as the rank.
class TrainTest : public testing::Test {
 protected:
  using Flags = std::vector<std::string>;

  Flags With(const Flags& flags) const {
    Flags all = flags;
    for (const auto& [flag, value] : defaults_) {
      if (std::ranges::find(flags, flag) == flags.end()) all.insert(all.end(), {flag, value});
    }
    return all;
  }

  TrainRun Train(const Flags& flags, Environment environment = {}) const {
    return RunTrain(out_, With(flags), std::move(environment));
  }

  // Starts a job of 5 steps, and returns once 2 are done. Rank 0 then waits for Release().
  std::unique_ptr<Process> StartHeld(Flags flags = {}, const std::string& events = "") const {
    flags.insert(flags.end(), {"--steps", "5"});
    auto train = std::make_unique<Process>(
        TrainCommandLine(out_, With(flags)),
        Environment{{"FAKE_EVENTS", "0:3:hold," + events}, {"FAKE_RELEASE", dir_ / "release"}});
    train->WaitForLine("step 2/5");
    return train;
  }
  void Release() const { dir_.Write("release", ""); }
  void Release(int step) const { dir_.Write(absl::StrCat("release", step), ""); }

  // `flags`, for a job on the real rank program. Each rank first runs the shell's `commands`, which
  // thus come after the job is prepared.
  Flags OnRealRanksAfter(const std::string& commands, Flags flags) const {
    const std::filesystem::path script =
        dir_.Write("rank.sh", absl::StrCat("#!/bin/sh\nif [ -n \"$ZEROD_GENERATION\" ]; then\n(cd ",
                                           dir_.path().native(), " && ", commands, ")\nfi\nexec ",
                                           BuiltProgram("zerod-rank"), " \"$@\"\n"));
    std::filesystem::permissions(script, std::filesystem::perms::owner_all);
    flags.insert(flags.end(), {"--rank-program", script, "--device", "cpu", "--reproducible"});
    return flags;
  }

  // The variables that a running `train` leaves for its owner; none if it has not yet.
  Environment Access() const {
    Environment variables;
    const std::string text = ReadFile(out_ / "state/coordinator.env").value_or("");
    for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
      variables.insert(std::pair<std::string, std::string>(
          absl::StrSplit(absl::StripPrefix(line, "export "), '=')));
    }
    return variables;
  }

  // Starts another command of zerod, for the running `train`.
  std::unique_ptr<Process> Steer(Flags words) const {
    words.insert(words.begin(), BuiltProgram("zerod"));
    return std::make_unique<Process>(words, Access());
  }

  // Until a file in --out has `text`.
  void WaitForText(const std::filesystem::path& name, const std::string& text) const {
    const absl::Time deadline = absl::Now() + kProcessDeadline;
    while (!absl::StrContains(ReadFile(out_ / name).value_or(""), text)) {
      if (absl::Now() > deadline) throw std::runtime_error(name.native() + " never had " + text);
      absl::SleepFor(absl::Milliseconds(5));
    }
  }

  // The process of `train` whose command line has `text`.
  static pid_t Find(const Process& train, std::string_view text) {
    for (const auto& [pid, command] : train.Group()) {
      if (absl::StrContains(command, text)) return pid;
    }
    throw std::runtime_error("no process has " + std::string(text));
  }

  std::string Read(const std::filesystem::path& name) const {
    return ReadFile(out_ / name).value();
  }

  // The content of every file in --out.
  std::map<std::string, std::string> Snapshot() const {
    std::map<std::string, std::string> files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(out_)) {
      files[entry.path()] = entry.is_regular_file() ? Read(entry.path()) : "";
    }
    return files;
  }

  const TempDir dir_;
  const std::filesystem::path out_ = dir_ / "runs/a";
  const std::map<std::string, std::string> defaults_ = {
      {"--model", ModelFixture::Gpt2().Write(dir_ / "gpt2")},
      {"--data", dir_.Write("data.txt", std::string(1279, 'a'))},  // With its end, 20 rows of 64.
      {"--rank-program", BuiltProgram("fake_rank")},
      {"--workers", "2"}};
};

}  // namespace zerod

#endif  // ZEROD_TESTS_CLIENT_TRAIN_FIXTURE_H_
