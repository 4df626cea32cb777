// Sends a host's heartbeats and step reports in batches, so that the coordinator's work follows the
// hosts and not the ranks. worker/link/batcher_link.h has the protocol.

#ifndef ZEROD_WORKER_AGENT_BATCHER_H_
#define ZEROD_WORKER_AGENT_BATCHER_H_

#include <atomic>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/time/time.h"
#include "rpc/call_stream.h"
#include "storage/descriptor.h"

namespace zerod {

// Each worker has one. The first that gets the socket's name serves the host, and another takes
// over when that one ends.
//
// Heartbeats go out once in an `interval`. A generation's reports go out as soon as all of its
// ranks that are connected have made theirs, and otherwise with the heartbeats.
class Batcher {
 public:
  Batcher(const Endpoint& worker, const Connection& connection, absl::Duration interval);
  ~Batcher();

 private:
  struct Peer;
  using Peers = std::vector<std::shared_ptr<Peer>>;

  void Run();
  // Returns whether the peer is still there, and has kept to the protocol.
  bool Receive(Peer& peer) const;
  void SendHeartbeats();
  void SendReports(bool incomplete_too);

  const std::string name_;
  const std::string token_;
  BatchStreams streams_;
  // While heartbeats have no answer, the next may never arrive.
  const std::shared_ptr<std::atomic<bool>> beats_pending_ = std::make_shared<std::atomic<bool>>();
  const absl::Duration interval_;
  const Descriptor stop_;
  Peers peers_;
  std::thread thread_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_AGENT_BATCHER_H_
