#ifndef ZEROD_WORKER_ENGINE_BUFFER_POOL_H_
#define ZEROD_WORKER_ENGINE_BUFFER_POOL_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace zerod {

// Flat tensors in one kind of memory, each on a 256-byte boundary. A tensor's memory comes back to
// the pool with its last reference, so a steady step maps nothing new.
class BufferPool {
 public:
  // Gives a block of so many bytes, or leaves that to the device's allocator by giving nothing.
  using Source = std::function<at::Tensor(int64_t bytes)>;

  explicit BufferPool(at::Device device, Source source = nullptr);

  // Not initialised, and perhaps in a larger block.
  at::Tensor Borrow(int64_t numel, at::ScalarType dtype);
  // Zeros, in a block of their own size.
  at::Tensor Allocate(int64_t numel, at::ScalarType dtype);
  // Frees the blocks that are not in use.
  void Trim();

  int64_t bytes() const;

 private:
  struct Blocks;

  at::Tensor NewBlock(int64_t bytes);
  at::Tensor Lend(at::Tensor block, int64_t numel, at::ScalarType dtype);

  at::Device device_;
  Source source_;
  std::shared_ptr<Blocks> blocks_;
};

}  // namespace zerod

#endif  // ZEROD_WORKER_ENGINE_BUFFER_POOL_H_
