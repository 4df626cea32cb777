// How jobs share the pool: a pure function of who wants what and who holds what.
//
// 1. Jobs that wait get their minimum, in order; those between two generations come first. If
//    there are too few, the job holds the free ones until more come, so later jobs cannot starve
//    it. A job for which the whole pool is too small holds nothing, and so blocks nobody.
// 2. If running jobs can make up what it lacks from above their own minimums, they are asked
//    to, newest first. They are not if an earlier job that still waits would get those workers.
// 3. What is left goes to jobs below their maximum, oldest first.

#ifndef ZEROD_SERVER_JOBS_SCHEDULER_H_
#define ZEROD_SERVER_JOBS_SCHEDULER_H_

#include <span>
#include <vector>

namespace zerod {

// What a job asks of the pool.
struct Claim {
  enum class State { kQueued, kRecovering, kRunning };

  State state = State::kQueued;
  int min_workers = 1;
  int max_workers = 1;
  bool elastic = true;  // It does with `min_workers` when another job waits.
  // Running: its workers that stay. Recovering: how many it had, which it gets back before others
  // grow.
  int had = 0;
  bool patient = false;      // It expects a lost worker's replacement, so it holds the free ones.
  std::vector<bool> usable;  // By worker.
};

inline constexpr int kNoJob = -1;

struct Share {
  std::vector<int> workers;  // The free ones that are set aside for it, in rising order.
  int surplus = 0;           // How many of its own a running job is to give up.
  // For a job that waits: the usable workers, and how many of them were free when its turn came.
  int usable = 0;
  int free = 0;
  std::vector<int> blockers;  // The jobs that run on the others or hold them, in rising order.
};

// `claims` are in the order of submission. `holders` has, for each worker, the claim that runs on
// it or kNoJob. Workers with greater `doubts` are taken later. Returns a share for each claim.
std::vector<Share> Allot(std::span<const Claim> claims, std::span<const int> holders,
                         std::span<const int> doubts = {});

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_SCHEDULER_H_
