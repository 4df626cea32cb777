// How jobs share the pool: a pure function of who wants what and who holds what.
//
// These rules are applied to the jobs of each priority in turn, from the most urgent down.
//
// 1. Jobs that wait get their minimum: first those between two generations, then those that are
//    overdue, and then the oldest job of the owner who has least. If there are too few, the job
//    holds the free ones until more come, so later jobs cannot starve it. A job for which the whole
//    pool is too small holds nothing, and so blocks nobody.
// 2. If running jobs that are no more urgent can make up what it lacks, they are asked to: from
// above
//    their minimums or, if that is not enough and they are less urgent, with all that they have.
//    They are not if an earlier job that still waits would get those workers.
// 3. What is left goes to jobs below their maximum, a worker at a time to the owner who has fewest.
// 4. A job that is still below takes from above the minimums of less urgent jobs, and of those
// whose
//    owner has at least two workers more.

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
  bool patient = false;  // It expects a lost worker's replacement, so it holds the free ones.
  int priority = 0;
  bool can_pause = true;
  int owner = 0;             // From 0, and less than the number of claims.
  double usage = 0;          // The workers that its owner has had of late, on average.
  bool overdue = false;      // It has been its owner's next job for too long.
  std::vector<bool> usable;  // By worker.
};

inline constexpr int kNoJob = -1;

struct Share {
  std::vector<int> workers;     // The free ones that are set aside for it, in rising order.
  int surplus = 0;              // How many of its own a running job is to give up.
  int yields_to = kNoJob;       // A more urgent job that gets some of those.
  bool is_owners_next = false;  // Of that owner's queued jobs of its priority, if they can run.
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
