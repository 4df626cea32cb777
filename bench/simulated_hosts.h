// Workers that train nothing, but load a coordinator as real ones do. Each has a connection of its
// own, and each host sends its heartbeats and reports in batches, over that of its first worker.

#ifndef ZEROD_BENCH_SIMULATED_HOSTS_H_
#define ZEROD_BENCH_SIMULATED_HOSTS_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "rpc/endpoint.h"

namespace zerod {

class SimulatedHosts {
 public:
  static constexpr int kRanks = 8;  // On each.

  // Returns once all have ranks. A host must get only one job.
  static absl::StatusOr<std::unique_ptr<SimulatedHosts>> Start(const Endpoint& endpoint, int hosts);
  // Every report must have had its answer.
  ~SimulatedHosts();

  // Sends the reports of the host's ranks. `done` is called on one of gRPC's threads.
  void Report(int host, int64_t step, std::function<void(absl::Status)> done);

 private:
  struct Worker;

  explicit SimulatedHosts(int hosts);
  absl::Status Register(const Endpoint& endpoint, int number);
  void Beat(absl::Duration interval);

  std::vector<std::unique_ptr<Worker>> workers_;
  std::atomic<int> registered_ = 0;
  std::atomic<int> seated_ = 0;  // So many know their ranks.
  absl::Mutex mutex_;
  int beats_ = 0;  // That have no answer yet.
  bool stopping_ = false;
  std::thread beater_;
};

}  // namespace zerod

#endif  // ZEROD_BENCH_SIMULATED_HOSTS_H_
