// What both ends of every gRPC call share: the channel, the token and the status.

#ifndef ZEROD_RPC_RPC_H_
#define ZEROD_RPC_RPC_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/support/status.h"
#include "rpc/endpoint.h"

namespace zerod {

inline constexpr char kAuthorizationHeader[] = "authorization";
inline constexpr int kMaxRequestBytes = 4 << 20;
inline constexpr int kMaxResponseBytes = 64 << 20;
// Of the data in one RelayChunk.
inline constexpr int kMaxChunkBytes = 1 << 20;
// Between two pings on a quiet connection to another host.
inline constexpr int kKeepaliveMilliseconds = 10000;

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

// A client's way to one coordinator. It connects on the first call. A failed TLS handshake is an
// Unavailable error, like a coordinator that is down: only the message tells them apart.
class Connection {
 public:
  // InvalidArgument if the token would leave this machine unencrypted, and nobody has asked for
  // that.
  static absl::StatusOr<Connection> Open(const Endpoint& endpoint);

  // Each of these is for one call. A channel that keeps failing is replaced.
  std::shared_ptr<grpc::Channel> channel() const;
  std::unique_ptr<grpc::ClientContext> NewContext(
      absl::Duration timeout = absl::InfiniteDuration()) const;

 private:
  class Channels;

  std::shared_ptr<Channels> channels_;
  std::string token_;
};

}  // namespace zerod

#endif  // ZEROD_RPC_RPC_H_
