// How a file or a tensor passes through the coordinator, which stores none.

#ifndef ZEROD_SERVER_TASKS_RELAY_H_
#define ZEROD_SERVER_TASKS_RELAY_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/reply.h"
#include "zerod/v1/worker.pb.h"

namespace zerod {

// Carries chunks from a worker to a caller. It holds one at most, and answers the sender only when
// the reader has taken it, so the slower of the two sets the pace.
class Relay {
 public:
  using Chunk = v1::RelayChunkRequest;

  uint64_t task_id() const { return task_id_; }
  void set_task_id(uint64_t task_id) { task_id_ = task_id; }
  bool started() const { return next_ > 0; }

  // After an error, `reply` is not called.
  absl::Status Put(const Chunk& chunk, Reply<v1::RelayChunkResponse> reply);
  // One at a time. After the last chunk it gets EndOfStream() or the error.
  void Take(Reply<Chunk> reply);
  // The first call counts. An error drops the chunk that is held.
  void End(const absl::Status& status);

  // Returns for how long the chunk that is held has waited for the reader.
  absl::Duration Tick(absl::Duration listened);

 private:
  void Pass();

  uint64_t task_id_ = 0;
  int64_t next_ = 0;
  std::optional<Chunk> held_;
  absl::Duration held_for_;
  Reply<v1::RelayChunkResponse> sender_;  // Of `held_`.
  Reply<Chunk> reader_;
  std::optional<absl::Status> end_;
};

}  // namespace zerod

#endif  // ZEROD_SERVER_TASKS_RELAY_H_
