// The coordinator's gRPC server.

#ifndef ZEROD_SERVER_RPC_SERVER_H_
#define ZEROD_SERVER_RPC_SERVER_H_

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "rpc/access.h"
#include "rpc/endpoint.h"
#include "server/coordinator.h"

namespace zerod {

struct RpcServer {
  std::string address;
  // Refuses new calls, and returns once the others have ended. Nothing depends on it: all that was
  // promised is on disk, so the process may end at any moment.
  std::function<void()> finish;
};

// Serves `coordinator` over gRPC. Port 0 in `listen` picks a free one. Call it once. `coordinator`
// and `access` must last as long as the process.
absl::StatusOr<RpcServer> ServeRpcs(Coordinator& coordinator, const Address& listen,
                                    const LiveAccess& access);

}  // namespace zerod

#endif  // ZEROD_SERVER_RPC_SERVER_H_
