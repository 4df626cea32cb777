// Starts and ends a worker's ranks.
//
// Beside a rank that replicates there waits a warm one, which has loaded its libraries. It was
// started as the same rank of the next generation, and is used if that is what comes.

#ifndef ZEROD_WORKER_AGENT_RANK_RUNNER_H_
#define ZEROD_WORKER_AGENT_RANK_RUNNER_H_

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "host/leftover_files.h"
#include "host/subprocess.h"
#include "worker/agent/offer.h"
#include "worker/link/worker_log.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// Thread-safe.
class RankRunner {
 public:
  // On another thread. `how` is as in ReportRankExitRequest.
  using OnExit = std::function<void(const v1::RankId&, const std::string& how, bool declined)>;

  RankRunner(const Offer& offer, std::map<std::string, std::string> environment,
             std::shared_ptr<const WorkerLog> log, OnExit on_exit);

  // While there is none. `store` is the name of the worker's ReplicaStore.
  absl::Status StartRank(const v1::Assignment& assignment, const std::string& used_out_dir,
                         const std::string& store);
  void EndRank();
  bool has_rank();

  // Does nothing unless the rank is of that job and memory allows, nor twice for one rank.
  void WarmUp(const std::string& job_id);
  void EndWarmRank();
  std::string warm_job();  // Empty if there is no warm rank.

 private:
  enum class Phase { kWarm, kRunning, kEnded };
  struct Process {
    v1::Assignment assignment;
    std::shared_ptr<std::atomic<Phase>> phase;
    Descriptor signal{-1};  // See kWarmVariable.
    std::unique_ptr<Subprocess> child;
  };

  absl::StatusOr<Process> Launch(const v1::Assignment& assignment, Phase phase)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Kill(std::optional<Process>& process) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Offer& offer_;
  const std::shared_ptr<const WorkerLog> log_;
  const OnExit on_exit_;
  absl::Mutex mutex_;
  std::map<std::string, std::string> environment_ ABSL_GUARDED_BY(mutex_);
  std::optional<LeftoverFiles> nccl_files_ ABSL_GUARDED_BY(mutex_);
  std::optional<Process> rank_ ABSL_GUARDED_BY(mutex_);
  std::optional<Process> warm_ ABSL_GUARDED_BY(mutex_);
  std::future<void> upload_ ABSL_GUARDED_BY(mutex_);  // Of the logs of ranks that have ended.
};

}  // namespace zerod

#endif  // ZEROD_WORKER_AGENT_RANK_RUNNER_H_
