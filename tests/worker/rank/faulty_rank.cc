// zerod-rank with additions for tests.
//
// FAULTS has a letter for each step: on rank 1, one element of a real gradient becomes Inf (I),
// -Inf (J) or NaN (N), or is left alone (.). Around each step it checks that the weights and the
// moments change unless the step was skipped.
//
// With FILE_LIMIT, rank 1 can write no file of more bytes than that. With HOMES, each rank works in
// the folder that has its number there.
//
// With CRASH_AT, the job's first rank to end that step dies. With ZERO_AT_START, it zeroes a
// parameter's `weights`, or that state of its optimizer, each time that it starts. It always checks
// that its own state follows the job's step.
//
// With LOAD_LIMIT, it fails if building and loading the model raised the peak resident memory by
// more than that many MiB.

#include <ATen/ATen.h>
#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>

#include "engine/check.h"
#include "host/environment.h"
#include "host/host.h"
#include "worker/rank/job/training_loop.h"
#include "worker/rank/trainer/lm_workload.h"
#include "zerod/job.h"

namespace zerod {
namespace {

at::Tensor StateBits(Engine<CausalLm>& engine) {
  std::vector<at::Tensor> parts;
  for (const at::Tensor& parameter : engine.module().parameters()) {
    parts.push_back(engine.GetParameter(parameter).flatten());
    parts.push_back(engine.GetOptimizerState(parameter, "exp_avg").flatten());
    parts.push_back(engine.GetOptimizerState(parameter, "exp_avg_sq").flatten());
  }
  return at::cat(parts).view(at::kInt);
}

void SpoilDisks(int rank) {
  if (const std::string bytes = Variable("FILE_LIMIT"); !bytes.empty() && rank == 1) {
    const rlimit limit{std::stoul(bytes), RLIM_INFINITY};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  if (const std::filesystem::path homes = Variable("HOMES"); !homes.empty()) {
    std::filesystem::current_path(homes / std::to_string(rank));
  }
}

void Train(Job& job) {
  SpoilDisks(job.world().rank());
  const int64_t before = PeakResidentBytes();
  LmWorkload workload(job);
  const int64_t growth = (PeakResidentBytes() - before) >> 20;
  const std::string limit = Variable("LOAD_LIMIT");
  ZEROD_REQUIRE(limit.empty() || growth <= std::stoi(limit), "loading took ", growth, " MiB");

  Engine<CausalLm>& engine = workload.engine();
  ZEROD_REQUIRE(job.user_state() == std::string(engine.steps(), '.'), "the user's state is wrong");
  const at::Tensor first = engine.module().parameters()[0];
  if (const std::string what = Variable("ZERO_AT_START"); what == "weights") {
    engine.SetParameter(first, at::zeros(first.sizes()));
  } else if (!what.empty()) {
    engine.SetOptimizerState(first, what, at::zeros(first.sizes()));
  }
  const std::string faults = Variable("FAULTS");
  if (!faults.empty() && job.world().rank() == 1) {
    // Its last element is in the last worker's shard.
    engine.module().named_parameters()["transformer.h.1.mlp.c_proj.weight"].register_hook(
        [&](const at::Tensor& gradient) {
          const char fault = faults.at(engine.steps());
          at::Tensor changed = gradient.clone();
          if (fault != '.') {
            changed.view(-1)[-1] = fault == 'I' ? INFINITY : fault == 'J' ? -INFINITY : NAN;
          }
          return changed;
        });
  }

  const int64_t first_step = engine.steps();
  at::Tensor state;
  int64_t skipped = engine.skipped_steps();
  RunTrainingLoop(job, workload, [&] {
    if (engine.steps() > first_step && Variable("CRASH_AT") == std::to_string(engine.steps()) &&
        std::filesystem::create_directory(job.out_dir() + "/crashed")) {
      std::raise(SIGKILL);
    }
    job.user_state() += '.';
    if (faults.empty()) return;
    const at::Tensor earlier = std::exchange(state, StateBits(engine));
    const bool was_skipped =
        std::exchange(skipped, engine.skipped_steps()) != engine.skipped_steps();
    ZEROD_REQUIRE(!earlier.defined() || state.equal(earlier) == was_skipped, "step ",
                  engine.steps(), was_skipped ? " changed the state" : " changed nothing");
  });
}

}  // namespace
}  // namespace zerod

int main() { return zerod::RunRank(zerod::Train); }
