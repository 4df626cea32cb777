#ifndef ZEROD_WORKER_RANK_LINK_TENSOR_UPLOADS_H_
#define ZEROD_WORKER_RANK_LINK_TENSOR_UPLOADS_H_

#include <cstdint>
#include <future>
#include <list>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "rpc/rpc.h"
#include "worker/link/task_channel.h"
#include "worker/rank/link/coordinator_link.h"

namespace zerod {

// Sends copies of tensors beside the training, each on its own thread, so that a slow reader holds
// up neither the job nor another reader.
class TensorUploads {
 public:
  explicit TensorUploads(Connection connection) : connection_(std::move(connection)) {}
  ~TensorUploads();

  void Start(uint64_t task_id, absl::StatusOr<TensorCopy> copy);
  // Before the process ends. It gives the readers a few seconds, and no more.
  void Drain();

 private:
  struct Upload {
    std::shared_ptr<TaskChannel> channel;
    std::future<void> done;
  };

  const Connection connection_;
  std::list<Upload> uploads_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_RANK_LINK_TENSOR_UPLOADS_H_
