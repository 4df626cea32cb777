// How a task sends its progress, its bytes and its outcome.

#ifndef ZEROD_WORKER_LINK_TASK_CHANNEL_H_
#define ZEROD_WORKER_LINK_TASK_CHANNEL_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "rpc/rpc.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {

// One task's way back to the coordinator. Thread-safe.
class TaskChannel {
 public:
  TaskChannel(Connection connection, uint64_t task_id);

  // One line on what a preparation is doing. It may be lost.
  void Tell(std::string_view line);
  // Sends the open `file` from `offset` to where it ends now, a chunk at a time and at the reader's
  // pace. `first` has what else goes with the first chunk. NotFound if the reader has left.
  absl::Status SendFile(int file, int64_t offset, v1::RelayChunkRequest first = {});
  // The same for `end` bytes, of which `read` gives each chunk in turn.
  absl::Status Send(int64_t end, int64_t offset,
                    absl::FunctionRef<absl::Status(int64_t, std::span<char>)> read,
                    v1::RelayChunkRequest first = {});
  // Waits for a coordinator that is down.
  absl::Status Finish(const absl::Status& outcome, v1::FinishTaskRequest result = {});

  // This call and all later ones end with Cancelled.
  void Cancel();

 private:
  template <typename Attempt>
  absl::Status Repeat(const Attempt& send);

  const Connection connection_;
  const uint64_t task_id_;
  absl::Mutex mutex_;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<grpc::ClientContext> call_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod

#endif  // ZEROD_WORKER_LINK_TASK_CHANNEL_H_
