#ifndef ZEROD_ENGINE_ZERO_BUFFER_POOL_H_
#define ZEROD_ENGINE_ZERO_BUFFER_POOL_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>

#include "engine/device/streams.h"

namespace zerod {

// Flat tensors in one kind of memory, each on a 256-byte boundary. A tensor's memory comes back to
// the pool with its last reference, so a steady step maps nothing new.
//
// Blocks and their events: a block comes back while a stream may still have work for it. So it is
// kept with an event of that stream, which its next user awaits. To the device's allocator every
// block belongs to kCompute, and needs no record_stream().
class BufferPool {
 public:
  // Gives a block of so many bytes, or leaves that to the device's allocator by giving nothing.
  using Source = std::function<at::Tensor(int64_t bytes)>;

  // The streams that touch a buffer first and last. The borrower orders the rest between them. In
  // host memory, the first is the host itself.
  struct Users {
    Stream first = Stream::kCompute;
    Stream last = Stream::kCompute;
  };

  BufferPool(std::shared_ptr<Streams> streams, at::Device device, Source source = nullptr);

  // Not initialised, and perhaps in a larger block.
  at::Tensor Borrow(int64_t numel, at::ScalarType dtype, Users users);
  // Zeros, in a block of their own size.
  at::Tensor Allocate(int64_t numel, at::ScalarType dtype);
  // Frees the blocks that are not in use.
  void Trim();

  int64_t bytes() const;

 private:
  struct Block;
  struct Blocks;

  Block NewBlock(int64_t bytes);
  void Await(const Block& block, Stream stream, Streams::Place place = Streams::Place::current());
  at::Tensor Lend(at::Tensor memory, int64_t numel, at::ScalarType dtype, Stream last);

  at::Device device_;
  Source source_;
  std::shared_ptr<Blocks> blocks_;
};

}  // namespace zerod

#endif  // ZEROD_ENGINE_ZERO_BUFFER_POOL_H_
