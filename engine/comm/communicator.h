// Collectives over a Transport for host memory, and perhaps another for a GPU's.
//
// Ranks that disagree: each collective has a number and a label, which the ranks compare along a
// tree, ahead of the data. Waiting ends the comparison, so a disagreement is an error on every rank
// that names both operations. The data's tag is a hash of the two, so data never lands in the wrong
// operation. A GPU's transport has no tags, so there they are compared before the data starts. For
// that the host waits for the other hosts, and not for a device.

#ifndef ZEROD_ENGINE_COMM_COMMUNICATOR_H_
#define ZEROD_ENGINE_COMM_COMMUNICATOR_H_

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "core/mesh.h"
#include "engine/comm/timeline.h"
#include "engine/comm/transport.h"
#include "engine/device/streams.h"
#include "zerod/error.h"

namespace zerod {

class Communicator;

// A collective in flight. It owns its buffers until it is waited for.
class [[nodiscard]] Collective {
 public:
  Collective() = default;

  // For a GPU's tensors it is the current stream that waits. Does nothing the second time.
  void Wait();

 private:
  friend class Communicator;

  Communicator* communicator_ = nullptr;
  int64_t number_ = 0;
  std::string label_;
  absl::Time start_;
  std::unique_ptr<Transfer> transfer_;
};

// Tensors are contiguous, and on the CPU or on device(). A label completes the sentence "rank 0
// wants to ...".
class Communicator {
 public:
  // With no `device`, the rank computes on the CPU. Only a test brings its own `streams`.
  explicit Communicator(std::unique_ptr<Transport> host,
                        std::unique_ptr<Transport> device = nullptr,
                        std::shared_ptr<Streams> streams = nullptr);

  int rank() const { return host_->rank(); }
  int size() const { return host_->size(); }
  at::Device device() const { return of_device().device(); }
  // Where a collective takes a user's tensor: host memory stays where it is.
  at::Device PlaceOf(const at::Tensor& tensor) const {
    return tensor.is_cpu() ? tensor.device() : device();
  }
  const std::shared_ptr<Streams>& streams() const { return streams_; }

  // See Transport::Allocate().
  at::Tensor AllocateForSending(int64_t bytes) { return of_device().Allocate(bytes); }
  Timeline& timeline() { return timeline_; }

  struct Progress {
    int64_t collectives;    // Begun so far.
    absl::Duration waited;  // For those that have ended.
    std::string label;      // Of the latest.
  };
  // Any thread may ask.
  Progress progress() const {
    const std::scoped_lock lock(label_mutex_);
    return {started_, absl::Nanoseconds(waited_nanoseconds_.load()), label_};
  }

  // For a caller whose exception has lost its class on the way.
  bool has_lost_peer() const { return lost_peer_; }

  // A new number, from 1, with which one user of this communicator tells its labels from another's.
  int NewUser() { return ++users_; }

  // In these two, every rank takes part, each in its own `group`, and all groups have one size. An
  // empty one is all ranks in their order.
  //
  // `unsharded` has an equal part for each member, and this rank's is already in its place.
  Collective AllGather(std::string_view label, const at::Tensor& unsharded,
                       const Group& group = {});
  // Sends row i of `rows`, which may lie apart, to member i. `received` gets the rows that the
  // other members have for this rank, in their order; its own stays where it is.
  Collective AllToAll(std::string_view label, const at::Tensor& rows, const at::Tensor& received,
                      const Group& group = {});
  // Leaves in this rank's part of `unsharded` the sum of all ranks' such parts, in any order and in
  // the tensor's own precision. Only a transport that gains by it has one.
  bool has_reduce_scatter() const { return size() > 1 && of_device().has_reduce_scatter(); }
  Collective ReduceScatter(std::string_view label, const at::Tensor& unsharded);
  Collective Broadcast(std::string_view label, const at::Tensor& tensor, int root);
  // Any messages between other ranks' device() and this one's. Every rank calls it.
  Collective Exchange(std::string_view label, std::vector<Message> sends,
                      std::vector<Message> receives);

  // These wait. The first returns the ranks' tensors, stacked.
  at::Tensor GatherCopies(std::string_view label, const at::Tensor& tensor);
  // Of a small tensor in host memory, in place.
  void TakeMaximum(std::string_view label, const at::Tensor& tensor);
  void TakeSum(std::string_view label, const at::Tensor& integers);
  std::vector<std::string> GatherStrings(std::string_view label, std::string_view text);
  // The lowest rank's error, with its name, or OK.
  absl::Status FirstError(std::string_view label, const absl::Status& status);
  // Ends the comparison of all collectives that have started. One rank can then wait for them
  // while the others do something else.
  void RequireAgreement() { RequireAgreementUpTo(started_); }

 private:
  friend class Collective;

  struct Announcement {
    int64_t number;
    at::Tensor wishes;
    std::unique_ptr<Transfer> transfer;
  };

  using Starter = std::function<std::unique_ptr<Transfer>(Transport&, int tag)>;

  Transport& of_device() const { return device_ ? *device_ : *host_; }
  Collective Start(std::string_view label, const at::Tensor& tensor, const Starter& start);
  void Finish(const Collective& collective, Transfer& transfer);
  // Call it in the handler of `error`. Returns whether that is the first failure; if it is, and a
  // peer was lost, the device's transfers are aborted.
  bool RecordFailure(const Error& error);
  void RequireAgreementUpTo(int64_t number);

  std::unique_ptr<Transport> host_;
  std::unique_ptr<Transport> device_;  // Null on a CPU.
  std::shared_ptr<Streams> streams_;
  Group all_;
  int users_ = 0;
  bool lost_peer_ = false;
  std::atomic<int64_t> started_ = 0;
  mutable std::mutex label_mutex_;
  std::string label_;
  std::atomic<int64_t> waited_nanoseconds_ = 0;
  Timeline timeline_;
  std::deque<Announcement> unchecked_;
  std::exception_ptr failure_;  // After one, the ranks are out of step for good.
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_COMMUNICATOR_H_
