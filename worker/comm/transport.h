// The seam to a communication library. Every collective is built from this one operation.

#ifndef ZEROD_WORKER_COMM_TRANSPORT_H_
#define ZEROD_WORKER_COMM_TRANSPORT_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace zerod {

struct Message {
  int peer = 0;
  at::Tensor data;  // Contiguous, and not empty.
};

// Messages on their way. It keeps their tensors alive, and nobody else may touch what it receives,
// or change what it sends, until Wait() returns.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Throws PeerLostError.
  virtual void Wait() = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual at::Device device() const = 0;

  // Bytes on a 256-byte boundary from which messages leave faster, if there is such memory.
  virtual at::Tensor Allocate(int64_t /*bytes*/) { return {}; }

  // Messages of one tag between two ranks meet in the order in which they were started.
  virtual std::unique_ptr<Transfer> Start(std::vector<Message> sends, std::vector<Message> receives,
                                          int tag) = 0;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_COMM_TRANSPORT_H_
