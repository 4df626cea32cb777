// How a rank talks to a worker's store of replicas. It is not gRPC, which would copy each byte
// several times, and could not share memory.
//
// A store has a TCP port and, for its own host, a Unix socket with no file. It sends a nonce, and
// the rank answers with Proof(). Then each ReplicaRequest gets a ReplicaReply.

#ifndef ZEROD_WORKER_REPLICAS_WIRE_H_
#define ZEROD_WORKER_REPLICAS_WIRE_H_

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "storage/descriptor.h"

namespace zerod {

// By this a worker tells its rank its store's name: "PORT-RANDOM".
inline constexpr char kReplicaStoreVariable[] = "ZEROD_REPLICA_STORE";

using Nonce = std::array<char, 32>;

// Shows that the sender has a job's key, and which store it means.
Nonce Proof(std::string_view key, std::string_view store, const Nonce& nonce);

struct ReplicaRequest {
  enum class Kind : int32_t {
    kPut = 1,  // The `bytes` of the shard follow, or else its memory comes as a descriptor.
    kGet = 2,  // After the reply come `bytes` of the shard, from `offset` on.
  };

  Kind kind = Kind::kGet;
  int32_t shard = 0;
  int64_t generation = 0;
  int64_t step = 0;
  int64_t slot = 0;  // With kPut: 0 or 1. It replaces the shard that was put there before.
  int64_t offset = 0;
  int64_t bytes = 0;
};

struct ReplicaReply {
  int64_t code = 0;  // Of an absl::Status.
};

class Wire {
 public:
  // By the Unix socket if the store is on this host, and otherwise at `host`.
  static absl::StatusOr<Wire> Connect(const std::string& store, const std::string& host,
                                      absl::Duration timeout);
  // Non-blocking. The first has the kernel choose a port.
  static absl::StatusOr<Descriptor> ListenOnTcp(bool only_loopback, int& port);
  static absl::StatusOr<Descriptor> ListenOnHost(const std::string& store);

  explicit Wire(Descriptor socket);

  void SetTimeout(absl::Duration timeout) const;  // Zero: none.
  bool is_local() const;
  // From any thread: calls fail from now on.
  void Shutdown() const;

  // `attached` goes along if it is not negative.
  absl::Status Send(std::string_view bytes, int attached = -1) const;
  absl::Status SendFile(int file, int64_t offset, int64_t bytes) const;
  absl::Status Receive(std::span<char> out, Descriptor* attached = nullptr) const;

 private:
  Descriptor socket_;
};

// A file that is only memory.
absl::StatusOr<Descriptor> NewMemoryFile();
absl::Status WriteToMemoryFile(const Descriptor& file, int64_t offset, std::string_view bytes);

}  // namespace zerod

#endif  // ZEROD_WORKER_REPLICAS_WIRE_H_
