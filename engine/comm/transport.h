// The seam to a communication library. Every collective can be built from Start().
//
// A rank has a transport for host memory, and with a GPU a second one for that. The second gets
// only collectives that all ranks have already agreed on, in one order, so it may ignore tags. A
// transfer of a GPU's tensors begins after the work that the current stream has been given, and
// its Wait() holds back the stream that is current then. Neither need hold back the host.

#ifndef ZEROD_ENGINE_COMM_TRANSPORT_H_
#define ZEROD_ENGINE_COMM_TRANSPORT_H_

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

  // The library's own collectives, where they beat messages. Both work in place on `unsharded`,
  // which is size() equal parts and not empty. This one fills the other ranks' parts, or else
  // returns null on every rank.
  virtual std::unique_ptr<Transfer> StartAllGather(const at::Tensor& /*unsharded*/) {
    return nullptr;
  }
  // This one leaves the sum of all ranks' parts r in part r of rank r.
  virtual bool has_reduce_scatter() const { return false; }
  virtual std::unique_ptr<Transfer> StartReduceScatter(const at::Tensor& /*unsharded*/) {
    return nullptr;
  }

  // After a peer is lost: frees the device of transfers that would wait for it for ever.
  virtual void Abort() {}
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_COMM_TRANSPORT_H_
