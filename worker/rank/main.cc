// zerod-rank: one rank of one generation of a job. A zerod-worker starts it.

#include <malloc.h>

#include "worker/rank/trainer.h"
#include "zerod/job.h"

namespace {

// Each step frees its activations and asks for the same again. Left alone, malloc returns them to
// the kernel in between, and every page faults anew.
void KeepFreedMemory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
}

void Train(zerod::Job& job) {
  zerod::Trainer trainer(job);
  KeepFreedMemory();
  while (!trainer.done()) {
    trainer.ComputeGradients();
    trainer.engine().Step();
  }
  trainer.WriteResult();
}

}  // namespace

int main() { return zerod::RunRank(Train); }
