// The shards of replicas that a worker holds. They outlive the ranks that made them.

#ifndef ZEROD_WORKER_REPLICAS_REPLICA_STORE_H_
#define ZEROD_WORKER_REPLICAS_REPLICA_STORE_H_

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "worker/replicas/wire.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// Thread-safe. A caller reaches only the job whose key it has.
class ReplicaStore {
 public:
  // `on_put` gets the job's id, on one of the store's threads.
  static absl::StatusOr<std::unique_ptr<ReplicaStore>> Start(
      bool only_loopback, std::function<void(const std::string&)> on_put);
  ~ReplicaStore();

  // For kReplicaStoreVariable.
  const std::string& name() const { return name_; }
  // Frees all that these do not cover.
  void Keep(std::vector<v1::ReplicaLease> leases);

 private:
  // A job's key, a generation, a shard and a slot.
  using Place = std::tuple<std::string, int64_t, int32_t, int64_t>;
  struct Shard {
    std::shared_ptr<const Descriptor> memory;
    int64_t step = 0;  // 0 until all of it has arrived.
    int64_t bytes = 0;
  };
  struct Caller {
    Wire wire;
    std::jthread thread;
    bool admitted = false;
    bool left = false;
  };

  ReplicaStore() = default;

  void Accept();
  absl::Status Serve(Caller& caller);
  absl::StatusOr<v1::ReplicaLease> Admit(Caller& caller);
  absl::Status Put(const Wire& wire, const std::string& key, const ReplicaRequest& request,
                   Descriptor attached);
  absl::Status Get(const Wire& wire, const std::string& key, const ReplicaRequest& request);
  bool IsLeased(const Place& place, int64_t step) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::string name_;
  std::function<void(const std::string&)> on_put_;
  Descriptor listeners_[2];
  absl::Mutex mutex_;
  std::vector<v1::ReplicaLease> leases_ ABSL_GUARDED_BY(mutex_);
  std::map<Place, Shard> shards_ ABSL_GUARDED_BY(mutex_);
  std::list<Caller> callers_;  // The acceptor's. The mutex guards their flags.
  std::thread acceptor_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_REPLICAS_REPLICA_STORE_H_
