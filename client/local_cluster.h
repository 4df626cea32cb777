// A coordinator and its workers, as child processes on loopback.

#ifndef ZEROD_CLIENT_LOCAL_CLUSTER_H_
#define ZEROD_CLIENT_LOCAL_CLUSTER_H_

#include <atomic>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "proto/endpoint.h"
#include "server/lease.h"
#include "worker/agent/subprocess.h"

namespace zerod {

class LocalCluster {
 public:
  struct Options {
    std::filesystem::path store;
    std::filesystem::path logs;
    int workers = 1;
    std::string rank_program;
    Lease lease;
  };

  // Returns once every worker has joined.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(const Options& options);
  // Returns once every process has ended, the ranks too.
  ~LocalCluster();

  const Endpoint& endpoint() const { return endpoint_; }

  // Only a parent learns how a process ended. These add that to what a connection shows.
  std::string ExplainFailure(std::string_view reason);
  std::string ExplainLostCoordinator(const absl::Status& error);

 private:
  explicit LocalCluster(Lease lease) : lease_(lease) {}

  absl::StatusOr<std::string> AwaitReady(Subprocess& process, std::string_view name) const;
  void WatchServer();

  const Lease lease_;
  Endpoint endpoint_;
  std::unique_ptr<Subprocess> server_;
  std::vector<std::unique_ptr<Subprocess>> workers_;
  std::atomic<bool> server_was_frozen_ = false;
  absl::Notification stopping_;
  std::thread watchdog_;
};

}  // namespace zerod

#endif  // ZEROD_CLIENT_LOCAL_CLUSTER_H_
