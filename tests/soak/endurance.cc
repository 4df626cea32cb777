// endurance [STEPS]: trains a tiny model for that long, and checks that no process grows.

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/soak/deployment.h"
#include "tests/soak/descendants.h"
#include "tests/support/model_fixture.h"
#include "tests/support/temp_dir.h"

namespace zerod::soak {
namespace {

constexpr int kSamples = 20;
constexpr int kSavesASample = 5;
// The first quarter fills the pools and the caches. The most in the last quarter may be this much
// above the most in the second. At 100,000 steps, that finds a leak of 21 bytes a step, or of one
// descriptor in ten saves.
constexpr Holdings kMostGrowth = {
    .resident_bytes = 1 << 20, .descriptors = 4, .threads = 4, .mappings = 16};

struct History {
  std::string program;
  std::vector<Holdings> samples;

  int64_t Most(int quarter, int64_t Holdings::* field) const {
    const auto begin = samples.begin() + quarter * kSamples / 4;
    return *std::ranges::max_element(begin, begin + kSamples / 4, {}, field).*field;
  }
};

Words WriteJob(const TempDir& dir, int64_t steps) {
  ModelFixture model = ModelFixture::Gpt2();
  model.config["n_layer"] = model.config["n_head"] = "1";
  model.config["n_embd"] = "8";
  std::string text;
  for (int i = 0; i < 2000; ++i) absl::StrAppend(&text, i * i, " ");
  return {"--model=" + model.Write(dir / "model").native(),
          "--data=" + dir.Write("squares.txt", text).native(),
          absl::StrCat("--steps=", steps),
          absl::StrCat("--checkpoint-every=", steps / kSamples / kSavesASample),
          "--precision=fp32",
          "--device=cpu",
          "--threads=1",
          "--seq-len=4",
          "--batch-size=2",
          "--micro-batch-size=1",
          "--set=zero_optimization.stage3_param_persistence_threshold=0"};
}

// The job waits before a step, far from a save, while its processes are looked at.
std::map<pid_t, History> TrainAndSample(int64_t steps) {
  const TempDir dir;
  const Testbed testbed(dir / "run");
  Controls& controls = testbed.controls();
  const std::unique_ptr<Deployment> train = Deployment::Train(
      testbed,
      {.flags = WriteJob(dir, steps), .stage = 3, .workers = 2, .lease = absl::Seconds(15)});
  const auto has_succeeded = [&] {
    const JobView job = train->Poll().value_or(JobView());
    if (job.state == JobView::State::kFailed) throw std::runtime_error(job.error);
    return job.state == JobView::State::kSucceeded;
  };
  std::map<pid_t, History> histories;
  for (int sample = 1; sample <= kSamples; ++sample) {
    controls.gate = steps * sample / kSamples;
    for (int64_t step = 0; step < controls.gate; step = controls.ranks[0].step) {
      Await("the job is to go on",
            [&] { return controls.ranks[0].step > step || has_succeeded(); });
      sleep(1);
    }
    std::string line = absl::StrFormat("step %7d, MiB:", controls.gate.load());
    for (const auto& [pid, process] : Descendants()) {
      History& history = histories[pid];
      history.program = process.program;
      const Holdings& now = history.samples.emplace_back(HoldingsOf(pid));
      absl::StrAppendFormat(&line, "  %s %.2f", process.program, now.resident_bytes / 0x1p20);
    }
    std::puts(line.c_str());
    std::fflush(stdout);
  }
  controls.gate = steps + 1;
  Await("the job is to end", has_succeeded);
  testbed.RequireNoLeftovers();
  return histories;
}

bool IsFlat(const std::map<pid_t, History>& histories) {
  bool flat = true;
  std::puts("The most in the second quarter of the run, and in the last:");
  absl::PrintF("%-14s%20s%20s%20s%20s\n", "", "KiB", "descriptors", "threads", "mappings");
  for (const auto& [pid, history] : histories) {
    if (history.samples.size() != kSamples) {
      throw std::runtime_error("a " + history.program + " did not last for the whole run");
    }
    absl::PrintF("%-14s", history.program);
    for (const auto field : {&Holdings::resident_bytes, &Holdings::descriptors, &Holdings::threads,
                             &Holdings::mappings}) {
      const int64_t unit = field == &Holdings::resident_bytes ? 1024 : 1;
      const int64_t early = history.Most(1, field);
      const int64_t late = history.Most(3, field);
      const bool grew = late - early > kMostGrowth.*field;
      absl::PrintF("%20s", absl::StrCat(grew ? "GREW " : "", early / unit, ", ", late / unit));
      flat = flat && !grew;
    }
    std::puts("");
  }
  return flat;
}

}  // namespace
}  // namespace zerod::soak

int main(int argc, char** argv) try {
  int64_t steps = 100000;
  if (argc > 2 || (argc > 1 && !absl::SimpleAtoi(argv[1], &steps)) || steps < 1000) {
    std::fputs("usage: endurance [STEPS], with at least 1000\n", stderr);
    return 2;
  }
  return zerod::soak::IsFlat(zerod::soak::TrainAndSample(steps)) ? 0 : 1;
} catch (const std::exception& error) {
  absl::FPrintF(stderr, "endurance: %s\n", error.what());
  return 1;
}
