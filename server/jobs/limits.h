// What the coordinator refuses. docs/limits.md states them; rpc/rpc.h has the messages'
// sizes.

#ifndef ZEROD_SERVER_JOBS_LIMITS_H_
#define ZEROD_SERVER_JOBS_LIMITS_H_

#include <cstddef>

namespace zerod {

inline constexpr int kDefaultMaxQueue = 1000;  // Jobs that have not ended.
inline constexpr int kMaxWorkers = 16384;
inline constexpr size_t kMaxUsers = 10000;
inline constexpr size_t kMaxConfigBytes = 256 << 10;
inline constexpr size_t kMaxFlagBytes = 64 << 10;  // Of a request, in all.
inline constexpr size_t kMaxNameBytes = 200;
inline constexpr size_t kMaxPathBytes = 4096;
inline constexpr size_t kMaxLrChanges = 1000;
inline constexpr size_t kMaxTasks = 256;    // That callers wait for.
inline constexpr size_t kMaxLogReads = 32;  // Of those: a viewer must not be able to take them all.
inline constexpr int kMaxTensorReads = 8;   // Of one job: its rank 0 holds a copy of each.
// A longer text from a worker is cut, not refused: it may be the only word of a failure.
inline constexpr size_t kMaxMessageBytes = 4096;

}  // namespace zerod

#endif  // ZEROD_SERVER_JOBS_LIMITS_H_
