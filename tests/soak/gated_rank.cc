// zerod-rank with the gate of controls.h between its steps.

#include <cstdlib>
#include <string>

#include "engine/device/tensor_heap.h"
#include "rpc/conventions.h"
#include "storage/activity.h"
#include "tests/soak/controls.h"
#include "worker/rank/job/training_loop.h"
#include "worker/rank/trainer/lm_workload.h"
#include "zerod/job.h"

int main() {
  using zerod::soak::Controls;
  const char* const run = std::getenv(zerod::soak::kRunVariable);
  Controls* const controls = run == nullptr ? nullptr : Controls::Map(run);
  if (controls == nullptr || controls->broken_worker == getppid()) return EXIT_FAILURE;

  zerod::InstallTensorHeap();
  return zerod::RunRank([controls](zerod::Job& job) {
    Controls::Rank& self = controls->ranks[job.world().rank()];
    self.step = 0;
    self.pid = getpid();
    self.generation = std::stoll(std::getenv(zerod::kGenerationVariable));

    zerod::LmWorkload workload(job);
    zerod::RunTrainingLoop(job, workload, [&] {
      const int64_t step = workload.engine().steps() + 1;
      if (step > job.steps()) return;
      // A rank that was frozen may wake after its successor has come.
      if (self.pid == getpid()) self.step = step;
      while (controls->stuck_rank == getpid()) usleep(zerod::soak::kHoldMicroseconds);
      while (job.world().is_global_zero() && step >= controls->gate) {
        zerod::Activity::Count();  // As in a long evaluation.
        usleep(zerod::soak::kHoldMicroseconds);
      }
    });
  });
}
