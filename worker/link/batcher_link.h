// How a worker or a rank hands its heartbeats and step reports to its host's batcher, which sends
// those of all in one call (worker/agent/batcher.h).
//
// The batcher has a Unix socket with no file, and each message is one packet:
//
//   the caller    a nonce of 32 bytes, and its token's scope
//   the batcher   BatcherProof(), so that no stranger who has taken the name gets a token
//   the caller    its token, and then any number of calls: a BatcherTag and a request
//   the batcher   for each call, kWait now and then, and at last kRefused, or kDone and a response

#ifndef ZEROD_WORKER_LINK_BATCHER_LINK_H_
#define ZEROD_WORKER_LINK_BATCHER_LINK_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "rpc/endpoint.h"
#include "storage/descriptor.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// By this a worker tells its rank the socket's name. Empty: there is no batcher.
inline constexpr char kBatcherVariable[] = "ZEROD_BATCHER";
inline constexpr size_t kBatcherNonceBytes = 32;

enum class BatcherTag : char {
  kHeartbeat = 'h',
  kReport = 'r',
  kWait = 'w',
  kDone = 'd',
  kRefused = 'x'
};

// The same for all workers that reach one coordinator with one token.
std::string BatcherName(const Endpoint& worker);
std::string BatcherProof(std::string_view token, std::string_view name, std::string_view nonce);

// These return an invalid one if they cannot.
Descriptor ListenAsBatcher(const std::string& name);
Descriptor ConnectToBatcher(const std::string& name, absl::Duration timeout);
// Never waits.
bool SendPacket(const Descriptor& socket, std::string_view packet);
// Empty if the other end has left, or has sent nothing in time.
std::string ReceivePacket(const Descriptor& socket);

// Whatever goes wrong, the caller then makes the call itself, which is safe and gets the true
// error. For one thread.
class BatcherLink {
 public:
  BatcherLink() = default;
  // `scope` is empty for a worker. `interval` is that of the heartbeats.
  BatcherLink(std::string name, std::string token, std::string scope, absl::Duration interval);

  // Whether the batcher has taken it.
  bool Send(const v1::HeartbeatRequest& beat) {
    return Call(BatcherTag::kHeartbeat, beat).has_value();
  }
  std::optional<v1::ReportStepResponse> Send(const v1::ReportStepRequest& report);

 private:
  std::optional<std::string> Call(BatcherTag tag, const google::protobuf::MessageLite& request);
  bool Connect();

  std::string name_;
  std::string token_;
  std::string scope_;
  absl::Duration interval_;
  Descriptor socket_;
  absl::Duration next_attempt_;  // By SteadyNow().
};

}  // namespace zerod

#endif  // ZEROD_WORKER_LINK_BATCHER_LINK_H_
