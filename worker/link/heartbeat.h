// How a worker or a rank shows the coordinator that it is alive.

#ifndef ZEROD_WORKER_LINK_HEARTBEAT_H_
#define ZEROD_WORKER_LINK_HEARTBEAT_H_

#include <functional>
#include <memory>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "rpc/rpc.h"
#include "worker/link/batcher_link.h"
#include "zerod/v1/worker.grpc.pb.h"

namespace zerod {

// Renews a lease from a thread of its own for as long as it exists, however long a step takes.
class Heartbeat {
 public:
  // `on_aborted` is called on that thread if the sender is a rank whose generation is over.
  Heartbeat(Connection connection, v1::HeartbeatRequest request, absl::Duration interval,
            BatcherLink batcher, std::function<void()> on_aborted = nullptr);
  ~Heartbeat();

  // From now on `amend` gets each beat before it is sent, on that thread.
  void Amend(std::function<void(v1::HeartbeatRequest&)> amend);

 private:
  void Run();

  const Connection connection_;
  v1::HeartbeatRequest request_;
  const absl::Duration interval_;
  BatcherLink batcher_;
  const std::function<void()> on_aborted_;
  absl::Mutex mutex_;
  std::function<void(v1::HeartbeatRequest&)> amend_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<grpc::ClientContext> call_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_LINK_HEARTBEAT_H_
