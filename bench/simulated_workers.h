#ifndef ZEROD_BENCH_SIMULATED_WORKERS_H_
#define ZEROD_BENCH_SIMULATED_WORKERS_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "rpc/endpoint.h"

namespace zerod {

using BenchClock = std::chrono::steady_clock;

// Workers that train nothing, but load a coordinator as real ones do: each has a connection for
// itself and one for its rank, and sends heartbeats on both.
class SimulatedWorkers {
 public:
  // Returns once all have a rank in the coordinator's one job. `sharing` workers use each pair of
  // connections.
  static absl::StatusOr<std::unique_ptr<SimulatedWorkers>> Start(const Endpoint& endpoint,
                                                                 int count, int sharing);
  ~SimulatedWorkers();

  // Sends the rank's report, and does not wait.
  void Report(int rank, int64_t step);
  // Waits for the replies to all reports, and returns when the last came.
  absl::StatusOr<BenchClock::time_point> AwaitReplies();

 private:
  struct Worker;

  explicit SimulatedWorkers(int count);
  absl::Status Register(const Endpoint& endpoint, int number, bool shares);
  void Beat(absl::Duration interval);

  std::vector<std::unique_ptr<Worker>> workers_;  // By rank.
  std::atomic<int> registered_ = 0;
  absl::Mutex mutex_;
  int reports_ ABSL_GUARDED_BY(mutex_) = 0;  // That have no reply yet, like the next.
  int beats_ ABSL_GUARDED_BY(mutex_) = 0;
  BenchClock::time_point last_reply_ ABSL_GUARDED_BY(mutex_);
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread beater_;
};

}  // namespace zerod

#endif  // ZEROD_BENCH_SIMULATED_WORKERS_H_
