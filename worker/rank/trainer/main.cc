// zerod-rank: one rank of one generation of a job. A zerod-worker starts it.

#include <exception>

#include "engine/device/tensor_heap.h"
#include "host/version.h"
#include "worker/rank/job/training_loop.h"
#include "worker/rank/trainer/lm_workload.h"
#include "worker/rank/trainer/out_of_memory.h"
#include "zerod/job.h"

namespace {

void Train(zerod::Job& job) try {
  zerod::LmWorkload workload(job);
  zerod::RunTrainingLoop(job, workload);
} catch (const std::exception& error) {
  zerod::ExplainIfOutOfMemory(job, error);
  throw;
}

}  // namespace

int main(int argc, char** argv) {
  if (zerod::PrintVersionIfAsked("zerod-rank", argc, argv)) return 0;
  zerod::InstallTensorHeap();
  return zerod::RunRank(Train);
}
