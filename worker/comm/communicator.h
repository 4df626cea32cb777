// Collectives over a Transport.
//
// Ranks that disagree: each collective has a number and a label, which every rank sends to every
// other ahead of the data. Waiting compares them, so a disagreement is an error that names both
// operations. The data's tag is a hash of the two, so data never lands in the wrong operation.

#ifndef ZEROD_WORKER_COMM_COMMUNICATOR_H_
#define ZEROD_WORKER_COMM_COMMUNICATOR_H_

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "worker/comm/timeline.h"
#include "worker/comm/transport.h"

namespace zerod {

class Communicator;

// A collective in flight. It owns its buffers until it is waited for.
class [[nodiscard]] Collective {
 public:
  Collective() = default;

  // Does nothing the second time.
  void Wait();

 private:
  friend class Communicator;

  Communicator* communicator_ = nullptr;
  int64_t number_ = 0;
  std::string label_;
  absl::Time start_;
  std::unique_ptr<Transfer> transfer_;
};

// Tensors are contiguous. A label completes the sentence "worker 0 wants to ...".
class Communicator {
 public:
  explicit Communicator(std::unique_ptr<Transport> transport);

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }
  at::Device device() const { return transport_->device(); }

  // See Transport::Allocate().
  at::Tensor AllocateForSending(int64_t bytes) { return transport_->Allocate(bytes); }
  Timeline& timeline() { return timeline_; }

  struct Progress {
    int64_t collectives;    // Begun so far.
    absl::Duration waited;  // For those that have ended.
  };
  // Any thread may ask.
  Progress progress() const { return {started_, absl::Nanoseconds(waited_nanoseconds_.load())}; }

  // A new number, from 1, with which one user of this communicator tells its labels from another's.
  int NewUser() { return ++users_; }

  // `whole` is size() equal parts, and this rank's is already in its place.
  Collective AllGather(std::string_view label, const at::Tensor& whole);
  // Sends row r of `rows`, which may lie apart, to rank r. `received` gets the size() - 1 rows that
  // are meant for this rank, in rank order; its own stays where it is.
  Collective AllToAll(std::string_view label, const at::Tensor& rows, const at::Tensor& received);
  Collective Broadcast(std::string_view label, const at::Tensor& tensor, int root);

  // These wait. The first returns the ranks' tensors, stacked.
  at::Tensor GatherCopies(std::string_view label, const at::Tensor& tensor);
  std::vector<std::string> GatherStrings(std::string_view label, std::string_view text);
  // The lowest rank's error, with its name, or OK.
  absl::Status FirstError(std::string_view label, const absl::Status& status);

 private:
  friend class Collective;

  struct Announcement {
    int64_t number;
    at::Tensor texts;  // A row for each rank.
    std::unique_ptr<Transfer> transfer;
  };

  Collective Start(std::string_view label, const at::Tensor& tensor, std::vector<Message> sends,
                   std::vector<Message> receives);
  void Finish(const Collective& collective, Transfer& transfer);
  void RequireAgreementUpTo(int64_t number);
  void RequireAgreement(const Announcement& announcement) const;

  std::unique_ptr<Transport> transport_;
  int users_ = 0;
  std::atomic<int64_t> started_ = 0;
  std::atomic<int64_t> waited_nanoseconds_ = 0;
  Timeline timeline_;
  std::deque<Announcement> unchecked_;
  std::exception_ptr failure_;  // After one, the ranks are out of step for good.
};

}  // namespace zerod

#endif  // ZEROD_WORKER_COMM_COMMUNICATOR_H_
