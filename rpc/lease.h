// How long a process may be silent before it counts as frozen.

#ifndef ZEROD_RPC_LEASE_H_
#define ZEROD_RPC_LEASE_H_

#include <algorithm>

#include "absl/time/time.h"

namespace zerod {

// The time since any fixed point of a clock that never goes back.
using Instant = absl::Duration;

// Every time limit of the coordinator follows from one setting: how long a process may be silent.
struct Lease {
  absl::Duration length = absl::Seconds(15);

  static Lease WithInterval(absl::Duration interval) { return {interval * 10}; }

  // Between two heartbeats, and between two checks.
  absl::Duration interval() const { return length / 10; }
  // For a new process's first call: loading its libraries from a cold disk is slow.
  absl::Duration start_up() const { return length * 8; }
  // For the root cause of a failure to arrive, once a rank has reported the loss of a peer.
  absl::Duration root_cause_wait() const { return length / 3; }
  // For a lost worker's replacement, or for more new workers, before a job makes do with fewer.
  absl::Duration worker_wait() const { return length / 3; }
  // Before a resize whose save failed is tried again.
  absl::Duration stop_retry() const { return length * 4; }
  // Before a worker that has declined a job, or keeps failing, is tried again for the first time.
  absl::Duration first_back_off() const { return length * 4; }
  // For the reader of a relayed stream to take the next chunk.
  absl::Duration reader_wait() const { return length * 4; }

  // How much of the time between two checks counts as silence. A late check means that the
  // coordinator was suspended or starved and could hear nothing, as the others probably were too.
  absl::Duration Listened(absl::Duration between_checks) const {
    return std::min(between_checks, 2 * interval());
  }
};

}  // namespace zerod

#endif  // ZEROD_RPC_LEASE_H_
