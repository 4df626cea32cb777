// Which jobs the scheduler has to look at, however long the queue is, and how much each owner has
// had.

#ifndef ZEROD_SERVER_POOL_LINEUP_H_
#define ZEROD_SERVER_POOL_LINEUP_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/jobs/job_table.h"
#include "server/pool/worker_pool.h"

namespace zerod {

// Waiting jobs that the scheduler cannot tell apart stand in one line: they have the same owner,
// priority and size, and fit the same workers. It would serve them in order, so it needs only the
// first few. Any other job has a line of its own.
class Lineup {
 public:
  // An owner's next job goes ahead of all its equals once it has waited for so long.
  static constexpr absl::Duration kLongestWait = absl::Hours(24);

  explicit Lineup(const WorkerPool& pool) : pool_(pool) {}

  // Call it for a new job, and after each change.
  void Update(JobEntry& entry);
  // The first few of each line, in order of submission.
  std::vector<JobEntry*> Front();

  // The workers that the owner has had, on average over about a day. A restart loses it.
  double UsageOf(const std::string& owner) const;
  void Tick(absl::Duration listened);

 private:
  std::string LineOf(const JobEntry& entry) const;

  const WorkerPool& pool_;
  int64_t kinds_version_ = 0;  // That the lines are for.
  std::map<std::string, JobsBySequence> lines_;
  std::map<std::string, double> usage_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_POOL_LINEUP_H_
