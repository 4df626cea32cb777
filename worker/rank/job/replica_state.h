// The sink and the source for replicas.
//
// A shard of a replica is the bytes of a checkpoint's shard, then a manifest that lists only that
// shard, and then that manifest's length. The manifest of shard 0 also has the header.

#ifndef ZEROD_WORKER_RANK_JOB_REPLICA_STATE_H_
#define ZEROD_WORKER_RANK_JOB_REPLICA_STATE_H_

#include <cstdint>
#include <memory>

#include "engine/state/state_io.h"
#include "storage/descriptor.h"
#include "worker/rank/link/coordinator_link.h"
#include "worker/replicas/replica_client.h"

namespace zerod {

// Writes this rank's shard over the start of `memory`, which must outlast it. The record is the
// shard's size. It is never committed: the coordinator says when a replica is whole.
std::unique_ptr<StateSink> ReplicaSink(const Descriptor& memory);

// Collective. The assignment's replica. Each range comes from either worker that holds it, and is
// checked as it arrives. Throws DamagedCheckpointError.
std::unique_ptr<StateSource> OpenReplica(Communicator& communicator,
                                         const RankAssignment& assignment);

// To the store that `shard` names.
ReplicaClient ClientOf(const ReplicaShard& shard, const RankAssignment& assignment);

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_JOB_REPLICA_STATE_H_
