// soak [FIRST [COUNT]]: runs that many seeds, several at a time, and prints the totals.

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <numeric>
#include <sstream>
#include <string>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "tests/soak/run_plan.h"
#include "tests/store/store_server.h"
#include "tests/support/temp_dir.h"

namespace zerod::soak {
namespace {

namespace fs = std::filesystem;

// Of the seeds that passed. Their processes share it.
struct Totals {
  std::atomic<int> seeds;
  std::atomic<int> faults[kActions];
};

double CpuSecondsOfChildren() {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  return absl::ToDoubleSeconds(absl::DurationFromTimeval(usage.ru_utime) +
                               absl::DurationFromTimeval(usage.ru_stime));
}

void RunSeed(uint64_t seed, const Workload& workload, int store_port, bool verbose,
             Totals& totals) {
  const TempDir dir;
  std::ostringstream trace;
  try {
    const Tally tally = RunPlan(Plan::FromSeed(seed), workload, dir / "run", store_port, trace);
    for (int action = 0; action < kActions; ++action) totals.faults[action] += tally[action];
    ++totals.seeds;
    absl::PrintF("seed %d passed: %d faults, %.1f s of CPU\n%s", seed,
                 std::reduce(tally.begin(), tally.end()), CpuSecondsOfChildren(),
                 verbose ? trace.str() : "");
  } catch (const std::exception& error) {
    const fs::path kept = absl::StrCat(dir.path().native(), "-seed-", seed);
    fs::rename(dir / "run", kept);
    absl::PrintF("seed %d FAILED: %s\n%s\nIts files are in %s. To replay: tests/run soak %d 1\n",
                 seed, error.what(), trace.str(), kept.native(), seed);
  }
}

bool RunSeeds(uint64_t first, int count) {
  const TempDir inputs;
  const Workload workload(inputs.path());
  const StoreServer store(inputs / "store");
  auto& totals = *static_cast<Totals*>(
      mmap(nullptr, sizeof(Totals), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (int i = 0; i < count; ++i) workload.Undisturbed(Plan::FromSeed(first + i));

  // A seed spends most of its time waiting for leases.
  const int at_once = std::clamp(4 * static_cast<int>(std::thread::hardware_concurrency()), 4, 32);
  for (int i = 0; i < count; ++i) {
    if (i >= at_once) wait(nullptr);
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    RunSeed(first + i, workload, store.port(), /*verbose=*/count == 1, totals);
    std::fflush(stdout);
    std::_Exit(0);
  }
  for (int left = std::min(count, at_once); left > 0; --left) wait(nullptr);

  int faults = 0;
  for (int action = 0; action < kActions; ++action) {
    faults += totals.faults[action];
    absl::PrintF("%6d  %s\n", totals.faults[action].load(), NameOf(static_cast<Action>(action)));
  }
  absl::PrintF("%d of %d seeds passed, with %d faults that took effect; %.1f s of CPU a seed\n",
               totals.seeds.load(), count, faults, CpuSecondsOfChildren() / count);
  return totals.seeds == count;
}

}  // namespace
}  // namespace zerod::soak

int main(int argc, char** argv) {
  uint64_t first = 1;
  int count = 100;
  if (argc > 3 || (argc > 1 && !absl::SimpleAtoi(argv[1], &first)) ||
      (argc > 2 && !absl::SimpleAtoi(argv[2], &count)) || count < 1) {
    std::fputs("usage: soak [FIRST [COUNT]]\n", stderr);
    return 2;
  }
  return zerod::soak::RunSeeds(first, count) ? 0 : 1;
}
