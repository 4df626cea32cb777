#ifndef ZEROD_SERVER_RPC_SERVER_H_
#define ZEROD_SERVER_RPC_SERVER_H_

#include <string>

#include "absl/status/statusor.h"
#include "proto/endpoint.h"
#include "server/access.h"
#include "server/coordinator.h"

namespace zerod {

// Serves `coordinator` over gRPC for the rest of the process's life, and returns the address. Port
// 0 in `listen` picks a free one. Call it once. `access` must last too.
//
// There is no shutdown: all that was promised is on disk, so the process may end at any moment.
absl::StatusOr<std::string> ServeForever(Coordinator& coordinator, const Address& listen,
                                         const Access& access);

}  // namespace zerod

#endif  // ZEROD_SERVER_RPC_SERVER_H_
