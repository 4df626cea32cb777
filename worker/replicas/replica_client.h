// A rank's connection to one worker's store of replicas.

#ifndef ZEROD_WORKER_REPLICAS_REPLICA_CLIENT_H_
#define ZEROD_WORKER_REPLICAS_REPLICA_CLIENT_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "worker/replicas/wire.h"

namespace zerod {

struct StoreAddress {
  std::string store;  // See kReplicaStoreVariable.
  std::string host;   // An IP address.
};

// Names a shard of a replica.
struct ShardId {
  int64_t generation = 0;
  int64_t step = 0;
  int shard = 0;
};

// It connects when it is first used, and again after an error. An error names the store's host.
class ReplicaClient {
 public:
  ReplicaClient(StoreAddress address, std::string key, absl::Duration timeout)
      : address_(std::move(address)), key_(std::move(key)), timeout_(timeout) {}

  // A store on this host shares `memory` from now on, and any other gets a copy.
  absl::Status Put(const ShardId& id, int slot, const Descriptor& memory, int64_t bytes);
  absl::Status Get(const ShardId& id, int64_t offset, std::span<char> out);

 private:
  absl::StatusOr<const Wire*> Connect();
  absl::Status Call(const ReplicaRequest& request, int memory, std::span<char> out);
  absl::Status Named(const absl::Status& status);

  StoreAddress address_;
  std::string key_;
  absl::Duration timeout_;
  std::optional<Wire> wire_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_REPLICAS_REPLICA_CLIENT_H_
