// The address at which a rank listens for its peers. A host's name is no guide: it often resolves
// to loopback, or to an interface that the other hosts cannot reach.

#ifndef ZEROD_WORKER_RANK_LINK_PEER_ADDRESS_H_
#define ZEROD_WORKER_RANK_LINK_PEER_ADDRESS_H_

#include <string>

#include "absl/status/statusor.h"
#include "worker/rank/link/coordinator_link.h"

namespace zerod {

// The address from which this host reaches the coordinator. Empty if that is loopback.
absl::StatusOr<std::string> OwnAddress(const RankAssignment& assignment);

// Collective. The address from which this host reaches the coordinator or, if that is loopback, the
// one from which it reaches a peer on another host. Loopback if there is no such peer.
absl::StatusOr<std::string> ChoosePeerAddress(CoordinatorLink& link);

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_LINK_PEER_ADDRESS_H_
