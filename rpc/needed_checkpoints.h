#ifndef ZEROD_RPC_NEEDED_CHECKPOINTS_H_
#define ZEROD_RPC_NEEDED_CHECKPOINTS_H_

namespace zerod {

// The one key of a generation's store that the coordinator answers itself, at once. The value lists
// the checkpoints that exports and other jobs have yet to read, with a NUL after each path.
inline constexpr char kNeededCheckpointsKey[] = "coordinator/needed-checkpoints";

}  // namespace zerod

#endif  // ZEROD_RPC_NEEDED_CHECKPOINTS_H_
